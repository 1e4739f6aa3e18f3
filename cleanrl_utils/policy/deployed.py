"""A policy with the inputs that its exported file has: only what the actor sees, as one vector or by name."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.policy.acting import StructuredPolicy, decide
from cleanrl_utils.policy.evaluation import Moment
from cleanrl_utils.spaces.actions import action_entries, choices_of
from cleanrl_utils.spaces.encoded import Entry, encoding_of, visible_columns
from cleanrl_utils.spaces.masks import MaskLayout
from cleanrl_utils.spaces.nesting import is_named
from cleanrl_utils.spaces.packed import MASK
from cleanrl_utils.store.checkpoint import Checkpoint, stored_spaces

NO_LEGAL_ACTION = "the action mask leaves no legal action"


def _choices(space: gym.Space) -> list[tuple[int, int]]:
    """The first value and the number of values of each one-hot part of an entry."""
    is_one_hot = isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    return list(zip(*(column.tolist() for column in choices_of(space)))) if is_one_hot else []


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
    """In a subclass, `forward` takes the file's inputs, with a mask last, and `inputs_from` gives examples of them."""

    output_names: list[str]
    interface: Mapping[str, Any] = {}  # what the task says of its rate, its actuators and its units

    def __init__(self, policy: Any, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.policy, self._config = policy, checkpoint["config"]
        space, self._action_space = stored_spaces(checkpoint)
        self._space: Any = encoding_of(space) if isinstance(space, gym.spaces.Box) else space
        if self._space.mask_size:
            self.ends = nn.Buffer(torch.from_numpy(np.append(0, MaskLayout(self._action_space).counts.cumsum())))
            self.only_zero = nn.Buffer(torch.zeros(1, dtype=torch.long))

    def _if_legal(self, outputs: tuple[Tensor, ...], mask: Tensor) -> tuple[Tensor, ...]:
        if not self._space.mask_size:
            return outputs
        # ONNX has no assertions. So a part with no legal choice reads past the end of a table, which is an error.
        so_far = nn.functional.pad(mask.long().cumsum(1), (1, 0)).index_select(1, self.ends)
        zero = self.only_zero.index_select(0, (so_far[:, 1:] == so_far[:, :-1]).long().sum().unsqueeze(0))
        return tuple(output + zero.to(output.dtype) for output in outputs)

    def metadata(self) -> dict[str, Any]:
        return {
            "frame_stack": self._space.frames,
            "wrappers": self._config["wrappers"],
            "action_space": str(self._action_space),
            **({"interface": self.interface} if self.interface else {}),
        }

    def annotate(self, model: Any) -> None:
        for node in model.graph.node:
            if node.op_type == "Gather" and node.input[0] == "only_zero":
                node.name = NO_LEGAL_ACTION  # onnxruntime quotes the name of a node that fails
        for key, value in self.metadata().items():
            model.metadata_props.add(key=key, value=json.dumps(value))

    def notes(self) -> list[str]:
        """What someone who builds the inputs by hand must know."""
        notes = [f"It gives {', '.join(self.output_names)}."] * (self.output_names != ["action"])
        if self._space.mask_size:
            notes.append(f"{MASK} holds booleans, true for each legal choice.")
        if self._space.frames > 1:
            notes.append(f"It takes the last {self._space.frames} observations, the oldest first.")
        if wrappers := self._config["wrappers"]:
            notes.append(f"The wrappers are not in the file: {', '.join(wrappers)}.")
        for name, value in self.interface.items():
            if isinstance(value, Mapping):
                notes += [f"{name}:", *(f"  {entry}: {text}" for entry, text in value.items())] if value else []
            else:
                notes.append(f"{name}: {', '.join(map(str, value)) if isinstance(value, list) else value}")
        return notes


class DeployedFlat(Deployed):
    def __init__(self, policy: Any, checkpoint: Checkpoint, named: bool) -> None:
        super().__init__(policy, checkpoint)
        self._named, self._has_memory = named, hasattr(policy, "initial_state")
        self.output_names = ["action"] + ["next_state"] * self._has_memory
        hidden = self._config["critic_only_keys"]
        entries = {} if self._space.as_image else self._space.entries()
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

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        obs = inputs[0]
        if self._named:
            columns = [_flat(value, entry) for value, entry in zip(inputs, self._entries.values())]
            obs = torch.cat(columns, -1).flatten(1)
        if self._visible:
            obs = nn.functional.pad(obs, (0, 1)).index_select(1, self.places)
        state = inputs[len(self._entries) if self._named else 1] if self._has_memory else None
        actions, state = decide(self.policy, obs, state, inputs[-1] if self._space.mask_size else None, True)
        return self._if_legal((actions, state) if self._has_memory else (actions,), inputs[-1])

    def inputs_from(self, moments: Sequence[Moment]) -> dict[str, Tensor]:
        obs = torch.from_numpy(np.stack([moment.obs for moment in moments]))
        obs = obs if self._space.as_image else obs.float()
        others = {"state": torch.cat([moment.state for moment in moments])} if self._has_memory else {}
        if self._space.mask_size:
            others[MASK] = torch.from_numpy(np.concatenate([moment.legal for moment in moments]))
        if not self._named:
            return {"obs": obs[:, self._visible] if self._visible else obs} | others
        taken = {*self.output_names, *others}
        names = [f"obs.{name}" if name in taken else name for name in self._entries]
        return {name: _as_given(obs, entry) for name, entry in zip(names, self._entries.values())} | others

    def layout(self) -> list[dict[str, Any]]:
        """Where each entry lies in one frame of the flat input."""
        rows, start = [], 0
        for name, (space, columns) in self._entries.items():
            row: dict[str, Any] = {"name": name or "obs", "space": type(space).__name__}
            row |= {"shape": list(space.shape or ()), "start": start, "size": columns.shape[1]}
            if choices := _choices(space):
                row["one_hot"] = [{"first": first, "values": n} for first, n in choices]
            rows.append(row)
            start += columns.shape[1]
        return rows

    def metadata(self) -> dict[str, Any]:
        return {"observation_layout": self.layout()} | super().metadata()

    def notes(self) -> list[str]:
        if self._named or not any(self._entries):
            return super().notes()
        spans = ", ".join(f"{row['name']} [{row['start']}:{row['start'] + row['size']}]" for row in self.layout())
        return [f"In obs, the order is: {spans}. --named-inputs gives each its own input.", *super().notes()]


class DeployedEntries(Deployed):
    """An input for each entry that the actor sees, and an output for each entry of the action."""

    def __init__(self, policy: StructuredPolicy, checkpoint: Checkpoint) -> None:
        super().__init__(policy, checkpoint)
        self.output_names = list(action_entries(policy.action_space))
        self._names = [name for name in self._space.fields if name not in policy.hidden]
        if self._space.mask_size:
            self._names = [name for name in self._names if name != MASK] + [MASK]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._if_legal(tuple(self.policy.choose(dict(zip(self._names, inputs))).values()), inputs[-1])

    def inputs_from(self, moments: Sequence[Moment]) -> dict[str, Tensor]:
        entries = self.policy.entries_of(np.stack([moment.obs for moment in moments]))
        if self._space.mask_size:
            entries[MASK][-1] = True  # the episode may have ended there, with an empty one
        inputs = {}
        for name in self._names:
            rows = entries[name].float() if entries[name].dtype == torch.float64 else entries[name]
            inputs[f"obs.{name}" if name in self.output_names else name] = rows
        return inputs
