"""What a script shares with the other processes of its run, under torchrun. With one process, all of it does nothing.

Each process, or rank, steps its own share of the environments. All must make the same calls in the same order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.hardware.channel import Channel

Array = TypeVar("Array", Tensor, np.ndarray)
T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """This process's part in a run."""

    channel: Channel
    num_envs: int  # this and the next are the whole run's
    total_timesteps: int

    def envs_of(self, rank: int) -> range:
        count = self.channel.place.count
        return range(self.num_envs * rank // count, self.num_envs * (rank + 1) // count)

    @property
    def envs(self) -> range:
        return self.envs_of(self.channel.place.rank)


share: Share | None = None  # set while `train` runs beside other processes


def own_rank() -> int:
    return 0 if share is None else share.channel.place.rank


def is_first() -> bool:
    """Whether this is the process that writes the run folder."""
    return own_rank() == 0


def all_envs(args: ScriptArgs) -> int:
    """The environments of the whole run. In a script, `args.num_envs` counts those of this process."""
    return args.num_envs if share is None else share.num_envs


def own(items: Sequence[T]) -> Sequence[T]:
    """Of one item for each environment of the run, those of this process."""
    return items if share is None else items[share.envs.start : share.envs.stop]


def from_first(value: Any) -> Any:
    """What the first process has given."""
    return value if share is None else share.channel.from_first(value)


def join(values: Array, axis: int = 0) -> Array:
    """The values of all processes, concatenated. No gradient flows back through them."""
    if share is None:
        return values
    if isinstance(values, Tensor):
        return torch.from_numpy(join(values.numpy(force=True), axis)).to(values.device)
    shape = list(values.shape)
    shape[axis] = -1
    parts = share.channel.exchange(values.tobytes())
    return np.concatenate([np.frombuffer(part, values.dtype).reshape(shape) for part in parts], axis)


def jointly(function: Callable[..., np.ndarray], *tables: np.ndarray) -> np.ndarray:
    """Call `function` on the [steps, envs] tables of the whole run, and keep this process's columns of its result."""
    if share is None:
        return function(*tables)
    return function(*[join(table, axis=1) for table in tables])[:, share.envs.start : share.envs.stop]


def average_gradients(module: torch.nn.Module, metrics: dict[str, Tensor]) -> None:
    """After `backward`, make the gradients and the scalar metrics those of all processes' minibatches together."""
    if share is None:
        return
    gradients = []
    for weight in module.parameters():
        if weight.requires_grad:
            if (gradient := weight.grad) is None:  # another process may have used it
                gradient = weight.grad = torch.zeros_like(weight)
            gradients.append(gradient)
    flat = torch.cat([*(gradient.flatten() for gradient in gradients), torch.stack([*metrics.values()]).detach()])
    flat = share.channel.add_up(flat.mul_(len(share.envs) / share.num_envs))
    *pieces, means = flat.split([*(gradient.numel() for gradient in gradients), len(metrics)])
    for gradient, piece in zip(gradients, pieces):
        gradient.copy_(piece.view_as(gradient))
    metrics.update(zip(list(metrics), means.clone()))  # a view would keep the whole buffer
