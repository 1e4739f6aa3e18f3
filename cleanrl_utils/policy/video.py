"""Record a policy to .mp4 or .gif. Frames go straight to ffmpeg, so a long clip needs no more memory."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from cleanrl_utils.base.errors import RunError, UsageError, first_line, warn
from cleanrl_utils.base.files import replacing
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.policy.evaluation import episode_seeds, play, step_cap

TARGET_FPS = 15


def open_camera(make_env: Callable[[Any], gym.Env], args: ScriptArgs) -> gym.Env:
    """The script's environment, able to render. One frame is drawn now, so that a failure comes before training."""
    env = make_env(dataclasses.replace(args, render_mode="rgb_array"))
    try:
        env.reset(seed=0)
        if np.ndim(env.render()) != 3:  # type: ignore[arg-type]
            raise TypeError("render() returned no image")
    except Exception as error:
        env.close()
        raise UsageError(
            f"{args.env_id} cannot be recorded ({first_line(error)}). A video needs the render mode rgb_array."
        ) from None
    return env


def steps_per_second(env: gym.Env) -> float:
    dt = getattr(env.unwrapped, "dt", None)  # Shimmy's render_fps is wrong for dm_control
    return 1 / dt if dt else env.metadata.get("render_fps") or 30


def _fit(frame: Any, size: int) -> np.ndarray:
    image = Image.fromarray(np.asarray(frame, np.uint8)).convert("RGB")
    scale = min(1, size / max(image.size))
    width, height = (max(2, int(side * scale) // 2 * 2) for side in image.size)  # H.264 needs even sides
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def write_video(frames: Iterable[np.ndarray], path: Path, fps: float) -> None:
    from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter

    frames = iter(frames)
    first = next(frames)
    options: dict[str, Any] = {"preset": "veryfast", "threads": 1}
    if path.suffix.lower() == ".gif":  # a palette for each frame, since one for all would hold them in memory
        palette = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none"
        options |= {"codec": "gif", "ffmpeg_params": ["-filter_complex", palette]}
    with replacing(path) as temporary:
        with FFMPEG_VideoWriter(str(temporary.absolute()), first.shape[1::-1], fps, **options) as writer:
            encoder = writer.proc
            for frame in chain([first], frames):
                writer.write_frame(frame)
        if encoder.returncode:
            raise RunError(f"ffmpeg could not write {path}. Check that the disk has room.")


def record(
    policy: Any,
    env: gym.Env,
    path: Path,
    args: ScriptArgs,
    episodes: int = 1,
    max_frames: int | None = None,
    deterministic: bool = True,
) -> None:
    """Write episodes that play at the environment's true speed."""
    stride = args.video_stride or max(1, round(steps_per_second(env) / TARGET_FPS))
    brightest = 0

    def frames() -> Iterator[np.ndarray]:
        nonlocal brightest
        for seed in episode_seeds(args.seed, episodes):
            for moment in play(policy, env, seed, step_cap(env, args.eval_max_steps), deterministic):
                if moment.step % stride == 0:
                    frame = _fit(env.render(), args.video_size)
                    brightest = brightest or frame.max()
                    yield frame

    write_video(islice(frames(), max_frames), path, steps_per_second(env) / stride)
    if not brightest:
        warn(f"Every frame of {path} is black. Check render(), and that SDL_VIDEODRIVER is not set to dummy.")
