"""The last few observations as one array."""

import numpy as np


def stacked(stack: np.ndarray | None, frame: np.ndarray, frames: int, axis: int = 0) -> np.ndarray:
    """The stack without its oldest frame, and with this one last. An episode's first, with no stack yet, fills it."""
    if frames == 1:
        return frame
    if stack is None:
        return np.concatenate([frame] * frames, axis)
    kept = stack[len(frame) :] if axis == 0 else stack[:, frame.shape[1] :]
    return np.concatenate([kept, frame], axis)
