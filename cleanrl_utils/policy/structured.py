"""A policy over named entries, as evaluation, a user and an exported file each call it."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.policy.acting import TrainedPolicy
from cleanrl_utils.spaces.masks import MaskLayout
from cleanrl_utils.spaces.nesting import is_named, name_of, pick
from cleanrl_utils.spaces.packed import MASK, Joined, Packed, action_entries, join, joined_space
from cleanrl_utils.store.checkpoint import Checkpoint, stored_spaces

NO_LEGAL_ACTION = "the action mask leaves no legal action"


class StructuredPolicy(TrainedPolicy):
    """A script's `Policy` writes `choose`."""

    observation_space: Packed

    def choose(self, obs: dict[str, Tensor], deterministic: bool = True) -> dict[str, Tensor]:
        """From a batch of each entry that the actor sees, and of the mask, to a batch of each entry of the action."""
        raise NotImplementedError

    def ready(self, checkpoint: Checkpoint) -> Self:
        self.observation_space, self.action_space = stored_spaces(checkpoint)
        self.critic_only_keys = tuple(checkpoint["config"]["critic_only_keys"])
        self.hidden = [name for name in self.observation_space.fields if is_named(name, self.critic_only_keys)]
        if self.observation_space.mask_size and MASK in self.hidden:
            self.hidden.remove(MASK)  # it is applied, even where the actor may not read it
        self.masks, self._joined = MaskLayout(self.action_space), joined_space(self.action_space)
        self.reset()
        return self.requires_grad_(False).eval()

    def entries_of(self, packed: np.ndarray) -> dict[str, Tensor]:
        device, entries = next(self.parameters()).device, self.observation_space.unpack(packed)
        return {name: torch.from_numpy(rows).to(device) for name, rows in entries.items() if name not in self.hidden}

    def forward(self, obs: Tensor, deterministic: bool = True) -> Tensor:
        """For a batch from the script's `make_env`, in which observations are packed and actions joined."""
        return join(self.choose(self.entries_of(obs.numpy(force=True)), deterministic))

    @torch.inference_mode()
    def act(self, obs: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one observation, both in the environment's own form. Entries for the critic may be left out.

        `action_mask` is needed if the policy was trained with a mask that is no part of the observation.
        """
        space = self.observation_space
        is_packed = isinstance(obs, np.ndarray) and (obs.dtype, obs.shape) == (np.uint8, space.shape)
        if not is_packed:
            frame = space.pack(obs, self._legal(obs, action_mask), skip=self.hidden)
            older = [frame] * (space.frames - 1) if self._frames is None else [self._frames[len(frame) :]]
            obs = self._frames = np.concatenate([*older, frame])
        action = self(torch.tensor(obs)[None], deterministic).numpy(force=True).astype(self._joined.dtype)[0]
        return self._joined.split(action) if isinstance(self._joined, Joined) and not is_packed else action

    def _legal(self, obs: Any, mask: Any) -> Any:
        space = self.observation_space
        if not space.mask_size:
            if mask is not None:
                raise UsageError("this policy was trained without an action mask. Leave action_mask out.")
            return True
        if mask is None and space.mask_path is not None:
            try:
                mask = pick(obs, space.mask_path)
            except (KeyError, IndexError, TypeError):
                raise UsageError(f"the observation has no entry {name_of(space.mask_path)}. Add the mask.") from None
        if mask is None:
            raise UsageError(
                'this policy was trained with an action mask. Call act(obs, action_mask=info["action_mask"]), '
                "or give it what action_masks() returns."
            )
        return self.masks.check(self.masks.flat(mask))

    def outputs(self, *_: Tensor) -> NoReturn:
        """What pictures of a network's activations are drawn from."""
        raise UsageError("pictures are drawn for ppo_atari.py and ppo_qrnn.py only. Try --out x.mp4.")


class DeployedEntries(nn.Module):
    """The exported file: an input for each entry that the actor sees, and an output for each entry of the action."""

    def __init__(self, policy: StructuredPolicy, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.policy, self._config, self._space = policy, checkpoint["config"], policy.observation_space
        self.output_names = list(action_entries(policy.action_space))
        self._names = [name for name in self._space.fields if name not in policy.hidden]
        if self._space.mask_size:
            self._names = [name for name in self._names if name != MASK] + [MASK]
            self.ends = nn.Buffer(torch.from_numpy(np.append(0, policy.masks.counts.cumsum())))
            self.only_zero = nn.Buffer(torch.zeros(1, dtype=torch.long))
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        obs = dict(zip(self._names, inputs))
        actions = self.policy.choose(obs).values()
        if not self._space.mask_size:
            return tuple(actions)
        # ONNX has no assertions. So a part with no legal choice reads past the end of a table, which is an error.
        so_far = nn.functional.pad(obs[MASK].long().cumsum(1), (1, 0)).index_select(1, self.ends)
        zero = self.only_zero.index_select(0, (so_far[:, 1:] == so_far[:, :-1]).long().sum().unsqueeze(0))
        return tuple(action + zero.to(action.dtype) for action in actions)

    def name_nodes(self, graph: Any) -> None:
        """onnxruntime quotes the name of a node that fails."""
        for node in graph.node:
            if node.op_type == "Gather" and node.input[0] == "only_zero":
                node.name = NO_LEGAL_ACTION

    def inputs_from(self, whole: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From packed observations, the last of which may have ended an episode and so have an empty mask."""
        entries = self.policy.entries_of(whole["obs"].numpy().astype(np.uint8))
        if self._space.mask_size:
            entries[MASK][-1] = True
        inputs = {}
        for name in self._names:
            rows = entries[name].float() if entries[name].dtype == torch.float64 else entries[name]
            inputs[f"obs.{name}" if name in self.output_names else name] = rows
        return inputs

    def metadata(self) -> dict[str, Any]:
        return {
            "frame_stack": self._space.frames,
            "wrappers": self._config["wrappers"],
            "action_space": str(self.policy.action_space),
        }

    def order(self) -> str:
        """What someone who builds the inputs by hand must know."""
        notes = [f"It gives {', '.join(self.output_names)}."] * (self.output_names != ["action"])
        if self._space.mask_size:
            notes.append(f"{MASK} holds booleans, true for each legal choice.")
        if self._space.frames > 1:
            notes.append(f"It takes the last {self._space.frames} observations, the oldest first.")
        if wrappers := self._config["wrappers"]:
            notes.append(f"The wrappers are not in the file: {', '.join(wrappers)}.")
        return "\n".join(notes)
