"""Between an environment's own observations and a policy's input."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.spaces.actions import Joined, join, joined_space
from cleanrl_utils.spaces.encoded import encoding_of, outline, visible_columns
from cleanrl_utils.spaces.frames import stacked
from cleanrl_utils.spaces.masks import MaskLayout
from cleanrl_utils.spaces.nesting import Path, entry_of, is_named, leaves, name_of, pick, unlike_its_space
from cleanrl_utils.spaces.packed import MASK, Packed
from cleanrl_utils.store.checkpoint import Checkpoint, stored_spaces


class ActorInputs(nn.Module):
    """Picks the columns of a flat observation that the actor may see: all but those of --critic-only-keys."""

    def __init__(self, space: gym.spaces.Box, critic_only_keys: Sequence[str]) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.tensor(visible_columns(space, critic_only_keys)), persistent=False)
        self.size = len(self.columns)
        self.hides_some = self.size < space.shape[0]

    def forward(self, obs: Tensor) -> Tensor:
        return obs.index_select(-1, self.columns) if self.hides_some else obs

    def before(self, network: nn.Sequential) -> nn.Sequential:
        """The network, made to take whole observations."""
        return nn.Sequential(self, *network) if self.hides_some else network


def decide(policy: Any, obs: Tensor, state: Any, legal: Any, deterministic: bool) -> tuple[Tensor, Any]:
    """A batch's actions and the next state. Only a recurrent policy gets `state`, and only a masked one `legal`."""
    options: dict[str, Any] = {"deterministic": deterministic}
    if legal is not None:
        options["legal"] = torch.as_tensor(legal, device=obs.device)
    return (policy(obs, **options), None) if state is None else policy(obs, state, **options)


def first_state(policy: Any, count: int = 1) -> Tensor | None:
    return policy.initial_state(count) if hasattr(policy, "initial_state") else None


class TrainedPolicy(nn.Module):
    """Gives a script's `Policy`, which maps batches of tensors, a method for one observation at a time."""

    def ready(self, checkpoint: Checkpoint) -> Self:
        self.observation_space, self.action_space = stored_spaces(checkpoint)
        self.critic_only_keys = tuple(checkpoint["config"]["critic_only_keys"])
        self.mask_layout = MaskLayout(self.action_space)
        is_flat = isinstance(self.observation_space, gym.spaces.Box)
        self._encoding: Any = encoding_of(self.observation_space) if is_flat else self.observation_space
        self.reset()
        return self.requires_grad_(False).eval()

    def reset(self) -> None:
        """Call at the start of each episode, if the policy stacks frames or has a memory."""
        self._frames: np.ndarray | None = None
        self._memory: Tensor | None = None

    @torch.inference_mode()
    def act(self, obs: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one observation, as the environment gives it. Entries for the critic may be left out.

        `action_mask` is needed if the policy was trained with a mask that is no part of the observation.
        """
        legal = self._legal(obs, action_mask)
        batch = torch.tensor(self._network_input(obs), device=next(self.parameters()).device)[None]
        state = first_state(self) if self._memory is None else self._memory
        actions, self._memory = decide(self, batch, state, None if legal is None else legal[None], deterministic)
        return actions.cpu().numpy().astype(self.action_space.dtype)[0]

    def _legal(self, obs: Any, mask: Any) -> np.ndarray | None:
        space = self._encoding
        if not space.mask_size:
            if mask is not None:
                raise UsageError("this policy was trained without an action mask. Leave action_mask out.")
            return None
        if mask is None and space.mask_path is not None:
            mask = pick(obs, space.mask_path)
        if mask is None:
            raise UsageError(
                'this policy was trained with an action mask. Call act(obs, action_mask=info["action_mask"]), '
                "or give it what action_masks() returns."
            )
        return self.mask_layout.check(self.mask_layout.flat(mask))

    def _network_input(self, obs: Any) -> np.ndarray:
        encoding = self._encoding
        if not isinstance(obs, Mapping | tuple) and np.shape(obs) == encoding.shape != encoding.source.shape:
            return np.asarray(obs)  # the script's make_env has encoded it already
        if isinstance(obs, Mapping) and not isinstance(encoding.source, gym.spaces.Dict):
            raise UsageError(
                f"the observation is a dict, and the policy takes {outline(encoding.source)}. "
                "If it was trained on flattened ones, give it gymnasium.spaces.flatten(env.observation_space, obs)."
            )
        if encoding.as_image:
            frame = encoding.encode(entry_of(obs, (), encoding.source))
        else:
            frame = np.concatenate([self._flat(obs, path, space) for path, space in leaves(encoding.source)])
        self._frames = stacked(self._frames, frame, encoding.frames)
        return self._frames

    def _flat(self, obs: Any, path: Path, space: gym.Space) -> Any:
        if is_named(name_of(path), self.critic_only_keys):
            return np.zeros(gym.spaces.flatdim(space))
        value = entry_of(obs, path, space)
        if isinstance(space, gym.spaces.Discrete) and not space.contains(value):
            raise unlike_its_space(path, f"is {value}", space)
        return value.ravel() if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, value)


class StructuredPolicy(TrainedPolicy):
    """A policy over named entries. A script's `Policy` writes `choose`."""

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
