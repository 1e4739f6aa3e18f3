"""A policy over named entries, as evaluation and a user call it."""

from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.policy.acting import TrainedPolicy
from cleanrl_utils.spaces.actions import Joined, join, joined_space
from cleanrl_utils.spaces.frames import stacked
from cleanrl_utils.spaces.nesting import is_named
from cleanrl_utils.spaces.packed import MASK, Packed
from cleanrl_utils.store.checkpoint import Checkpoint


class StructuredPolicy(TrainedPolicy):
    """A script's `Policy` writes `choose`."""

    observation_space: Packed

    def choose(self, obs: dict[str, Tensor], deterministic: bool = True) -> dict[str, Tensor]:
        """From a batch of each entry that the actor sees, and of the mask, to a batch of each entry of the action."""
        raise NotImplementedError

    def ready(self, checkpoint: Checkpoint) -> Self:
        super().ready(checkpoint)
        self.hidden = [name for name in self.observation_space.fields if is_named(name, self.critic_only_keys)]
        if self.observation_space.mask_size and MASK in self.hidden:
            self.hidden.remove(MASK)  # it is applied, even where the actor may not read it
        self._joined = joined_space(self.action_space)
        return self

    def entries_of(self, packed: np.ndarray) -> dict[str, Tensor]:
        device, entries = next(self.parameters()).device, self.observation_space.unpack(packed)
        return {name: torch.from_numpy(rows).to(device) for name, rows in entries.items() if name not in self.hidden}

    def forward(self, obs: Tensor, deterministic: bool = True) -> Tensor:
        """For a batch from the script's `make_env`, in which observations are packed and actions joined."""
        return join(self.choose(self.entries_of(obs.numpy(force=True)), deterministic))

    @torch.inference_mode()
    def act(self, obs: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        space = self.observation_space
        is_packed = isinstance(obs, np.ndarray) and (obs.dtype, obs.shape) == (np.uint8, space.shape)
        if not is_packed:
            frame = space.pack(obs, self._legal(obs, action_mask), skip=self.hidden)
            obs = self._frames = stacked(self._frames, frame, space.frames)
        action = self(torch.tensor(obs)[None], deterministic).numpy(force=True).astype(self._joined.dtype)[0]
        return self._joined.split(action) if isinstance(self._joined, Joined) and not is_packed else action

    def outputs(self, *_: Tensor) -> NoReturn:
        """What pictures of a network's activations are drawn from."""
        raise UsageError("pictures are drawn for ppo_atari.py and ppo_qrnn.py only. Try --out x.mp4.")
