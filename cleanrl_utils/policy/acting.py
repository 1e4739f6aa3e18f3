"""Between an environment's own observations and a policy's input."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.spaces.encoded import encoding_of, is_named, outline, pick, visible_columns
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


class TrainedPolicy(nn.Module):
    """Gives a script's `Policy`, which maps batches of tensors, a method for one observation at a time."""

    def ready(self, checkpoint: Checkpoint) -> Self:
        self.observation_space, self.action_space = stored_spaces(checkpoint)
        self.critic_only_keys = tuple(checkpoint["config"]["critic_only_keys"])
        self._encoding = encoding_of(self.observation_space)
        self.reset()
        return self.requires_grad_(False).eval()

    def reset(self) -> None:
        """Call at the start of each episode, if the policy stacks frames or has a memory."""
        self._frames: np.ndarray | None = None
        self._memory: Tensor | None = None

    @torch.inference_mode()
    def act(self, obs: Any, deterministic: bool = True) -> Any:
        """The action for one observation, as the environment gives it. Entries for the critic may be left out."""
        device = next(self.parameters()).device
        batch = torch.tensor(self._network_input(obs), device=device)[None]
        if initial_state := getattr(self, "initial_state", None):
            memory = initial_state(1) if self._memory is None else self._memory
            actions, self._memory = self(batch, memory, deterministic=deterministic)
        else:
            actions = self(batch, deterministic=deterministic)
        return actions.cpu().numpy().astype(self.action_space.dtype)[0]

    def _network_input(self, obs: Any) -> np.ndarray:
        encoding = self._encoding
        if not isinstance(obs, Mapping | tuple) and np.shape(obs) == encoding.shape != encoding.source.shape:
            return np.asarray(obs)  # the script's make_env has encoded it already
        frame = encoding.encode(self._checked(obs, encoding.source, "")) if encoding.as_image else self._flat(obs)
        older = [frame] * (encoding.frames - 1) if self._frames is None else [self._frames[len(frame) :]]
        self._frames = np.concatenate([*older, frame])
        return self._frames

    def _flat(self, obs: Any) -> np.ndarray:
        parts: list[Any] = []
        for name, (path, space, columns) in self._encoding.entries().items():
            if is_named(name, self.critic_only_keys):
                parts.append(np.zeros(columns.shape[1]))
                continue
            try:
                value = self._checked(pick(obs, path), space, name)
            except (KeyError, IndexError, TypeError):
                raise UsageError(
                    f"the observation has no entry {name}. The policy takes {outline(self._encoding.source)}."
                ) from None
            parts.append(np.ravel(value) if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, value))
        return np.concatenate(parts)

    def _checked(self, value: Any, space: gym.Space, name: str) -> np.ndarray:
        label = f"the entry {name}" if name else "the observation"
        if isinstance(value, Mapping):
            raise UsageError(
                f"{label} is a dict, and the policy takes {outline(space)}. If it was trained on a Dict by a release "
                "that stored no layout, give it gymnasium.spaces.flatten(env.observation_space, obs)."
            )
        value = np.asarray(value.cpu() if torch.is_tensor(value) else value)
        if value.squeeze().shape != tuple(size for size in space.shape or () if size != 1):
            raise UsageError(f"{label} has the shape {value.shape}, and the policy takes one of {space.shape}.")
        value = value.reshape(space.shape or ())
        if isinstance(space, gym.spaces.Discrete) and not space.contains(value):
            raise UsageError(f"{label} is {value}, and the policy takes {space}.")
        return value
