"""The link between the processes of one run. torchrun watches them, and ends or restarts all when one is lost."""

import atexit
import io
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from cleanrl_utils.base.errors import RunError, UsageError, first_line
from cleanrl_utils.base.jobs import Place

TIMEOUT = timedelta(minutes=30)
TIMEOUT_FOR_THE_FIRST = timedelta(days=1)  # which evaluates, films and saves while the others wait
SHORT = 2048  # bytes from each process that travel in one round, with their length


class Channel:
    """Every process must make the same calls in the same order."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.waiting_since: float | None = None
        _meet(place)
        self._gloo: Any = dist.new_group(backend="gloo", timeout=TIMEOUT_FOR_THE_FIRST if place.rank else TIMEOUT)
        self._nccl: Any = None

    def use_device(self, device: torch.device) -> str:
        """Choose what carries the gradients, and name it. NCCL needs a GPU for each process."""
        has_nccl = device.type == "cuda" and dist.is_nccl_available()
        gpus = self.gather(str(torch.cuda.get_device_properties(device).uuid) if has_nccl else None)
        if None in gpus or len(set(gpus)) < len(gpus):
            return "Gloo" + ", since NCCL needs a GPU for each" * has_nccl
        torch.cuda.set_device(device)
        self._nccl = dist.new_group(backend="nccl", timeout=TIMEOUT)
        return "NCCL"

    def add_up(self, values: Tensor) -> Tensor:
        """The sum over the processes, with the same bits in each. `values` is overwritten."""
        group, sums = (self._nccl, values) if self._nccl and values.is_cuda else (self._gloo, values.cpu())
        self._call(dist.all_reduce, sums, group=group)
        return sums.to(values.device)

    def exchange(self, data: bytes) -> list[bytes]:
        """What each process has given, in their order. torch's `all_gather_object` is slower, and unpickles."""
        heads = self._all_gather(len(data).to_bytes(8) + data[:SHORT], 8 + SHORT)
        sizes = [int.from_bytes(head[:8]) for head in heads]
        tails = self._all_gather(data[SHORT:], max(sizes) - SHORT) if max(sizes) > SHORT else [b""] * len(heads)
        return [(head[8:] + tail)[:size] for head, tail, size in zip(heads, tails, sizes)]

    def gather(self, value: Any) -> list[Any]:
        """As `exchange`, for tensors and plain values."""
        return [_unpacked(data) for data in self.exchange(_packed(value))]

    def from_first(self, value: Any) -> Any:
        """The first process's tensors and plain values."""
        data = b"" if self.place.rank else _packed(value)
        self._call(dist.broadcast, size := torch.tensor(len(data)), 0, group=self._gloo)
        self._call(dist.broadcast, padded := _padded(data, int(size)), 0, group=self._gloo)
        return _unpacked(padded.numpy().tobytes()) if self.place.rank else value

    def _all_gather(self, data: bytes, size: int) -> list[bytes]:
        parts = [torch.empty(size, dtype=torch.uint8) for _ in range(self.place.count)]
        self._call(dist.all_gather, parts, _padded(data, size), group=self._gloo)
        return [part.numpy().tobytes() for part in parts]

    def _call(self, collective: Callable[..., Any], *inputs: Any, group: Any) -> None:
        self.waiting_since = time.monotonic()
        try:
            collective(*inputs, group=group)
        except RuntimeError as error:
            raise RunError(
                f"{self.place.name_of(self.place.rank)} lost contact with another process, whose own output says why "
                f"unless it was killed or its machine is down ({first_line(error):.200})."
            ) from None
        finally:
            self.waiting_since = None

    def close(self) -> None:
        if self._nccl and sys.exception():
            self._nccl.abort()  # a tidy end would wait for the process that has left
        elif self._nccl:
            dist.destroy_process_group(self._nccl)
        dist.destroy_process_group(self._gloo)
        self._gloo = self._nccl = None


def _padded(data: bytes, size: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data.ljust(size, b"\0")), np.uint8))


def _packed(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _unpacked(data: bytes) -> Any:
    """As a checkpoint is read, so that a message runs no code."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _meet(place: Place) -> None:
    """Make the default group, once: torch cannot make it again under torchrun."""
    if not dist.is_available():
        raise UsageError("this build of torch has no torch.distributed. Start the script with python.")
    if place.is_one_machine and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # or Gloo would listen on the network
    if dist.is_initialized():
        return
    try:
        store, rank, count = next(dist.rendezvous("env://", timeout=TIMEOUT))
        # After a restart the store still holds the last attempt's addresses, so each attempt takes keys of its own.
        if place.is_one_machine:
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        else:  # torchrun does not count a restart that another machine brought about
            attempt = str(store.add(f"starts-of-rank-{rank}", 1))
        store = dist.PrefixStore(f"attempt-{attempt}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=TIMEOUT)
    except ValueError as error:
        raise UsageError(f"WORLD_SIZE is set, but not all that torchrun sets ({error}). Use torchrun.") from None
    except RuntimeError as error:
        raise RunError(
            f"the {place.count} processes could not meet ({first_line(error):.300}). Check that all have started, and "
            "on several machines set GLOO_SOCKET_IFNAME to the network interface that joins them."
        ) from None
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
