"""A policy with the inputs that its exported file has: only what the actor sees, as one vector or by name."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.spaces.encoded import Entry, encoding_of, is_named, visible_columns
from cleanrl_utils.store.checkpoint import Checkpoint, stored_spaces

OUTPUTS = ("action", "next_state")


def _choices(space: gym.Space) -> list[tuple[int, int]]:
    """The first value and the number of values of each one-hot part of an entry."""
    if isinstance(space, gym.spaces.Discrete):
        return [(int(space.start), int(space.n))]
    if isinstance(space, gym.spaces.MultiDiscrete):
        return list(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist()))
    return []


def _flat(value: Tensor, entry: Entry) -> Tensor:  # [batch, (frames,) *shape] -> [batch, frames, columns]
    value = value.reshape(value.shape[0], len(entry.columns), -1)
    if choices := _choices(entry.space):
        hot = [value[..., i, None] == torch.arange(first, first + n) for i, (first, n) in enumerate(choices)]
        return torch.cat(hot, -1).float()
    return value


def _as_given(obs: Tensor, entry: Entry) -> Tensor:
    """The reverse of `_flat`, from whole observations."""
    value = obs[:, entry.columns]
    if choices := _choices(entry.space):
        parts = value.split([n for _, n in choices], -1)
        value = torch.stack([part.argmax(-1) + first for part, (first, _) in zip(parts, choices)], -1)
    frames = [len(entry.columns)] if len(entry.columns) > 1 else []
    return value.reshape(len(obs), *frames, *entry.space.shape or ())


class Deployed(nn.Module):
    def __init__(self, policy: Any, checkpoint: Checkpoint, named: bool) -> None:
        super().__init__()
        self.policy, self._config, self._named = policy, checkpoint["config"], named
        self._space, self._action_space = stored_spaces(checkpoint)
        self._encoding, hidden = encoding_of(self._space), self._config["critic_only_keys"]
        entries = {} if self._encoding.as_image else self._encoding.entries()
        self._entries = {name: entry for name, entry in entries.items() if not is_named(name, hidden)}
        if named and not any(self._entries):
            raise UsageError(
                "--named-inputs needs a Dict or Tuple observation, and this checkpoint has no such layout. "
                "Leave the flag out."
            )
        self._visible = visible_columns(self._space, hidden) if hidden else None
        if self._visible:  # each column's place in the input, or else that of a zero after it
            places = np.full(self._space.shape[0], len(self._visible))
            places[self._visible] = np.arange(len(self._visible))
            self.places = nn.Buffer(torch.from_numpy(places))
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        count = len(self._entries) if self._named else 1
        obs = inputs[0]
        if self._named:
            obs = torch.cat([_flat(value, entry) for value, entry in zip(inputs, self._entries.values())], -1).flatten(
                1
            )
        if self._visible:
            obs = nn.functional.pad(obs, (0, 1)).index_select(1, self.places)
        return self.policy(obs, *inputs[count:])

    def inputs_from(self, whole: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the policy's own inputs, `obs` and perhaps `state`."""
        obs, memory = whole["obs"], {name: value for name, value in whole.items() if name != "obs"}
        if not self._named:
            return {"obs": obs[:, self._visible] if self._visible else obs} | memory
        taken = {*OUTPUTS, *memory}
        return {
            f"obs.{name}" if name in taken else name: _as_given(obs, e) for name, e in self._entries.items()
        } | memory

    def layout(self) -> list[dict[str, Any]]:
        """Where each entry lies in one frame of the flat input."""
        rows, start = [], 0
        for name, (_, space, columns) in self._entries.items():
            row: dict[str, Any] = {"name": name or "obs", "space": type(space).__name__}
            row |= {"shape": list(space.shape or ()), "start": start, "size": columns.shape[1]}
            if choices := _choices(space):
                row["one_hot"] = [{"first": first, "values": n} for first, n in choices]
            rows.append(row)
            start += columns.shape[1]
        return rows

    def metadata(self) -> dict[str, Any]:
        return {
            "observation_layout": self.layout(),
            "frame_stack": self._encoding.frames,
            "wrappers": self._config["wrappers"],
            "action_space": str(self._action_space),
        }

    def order(self) -> str:
        """What someone who builds the input by hand must know."""
        notes = []
        if any(self._entries) and not self._named:
            spans = (f"{row['name']} [{row['start']}:{row['start'] + row['size']}]" for row in self.layout())
            notes.append(f"In obs, the order is: {', '.join(spans)}. --named-inputs gives each its own input.")
        if self._encoding.frames > 1:
            notes.append(f"It takes the last {self._encoding.frames} observations, the oldest first.")
        if wrappers := self._config["wrappers"]:
            notes.append(f"The wrappers are not in the file: {', '.join(wrappers)}.")
        return "\n".join(notes)
