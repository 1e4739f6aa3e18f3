"""The settings of the whole process under which a run trains."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.hardware.devices import choose_device


def keep_freed_memory() -> None:
    """Stop glibc from handing every large tensor back to the kernel, only to fault the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


@contextmanager
def configured_torch(args: ScriptArgs) -> Iterator[None]:
    """A small network is fastest on one thread, which also makes its result independent of --num-threads."""
    if args.device:  # refuse a wrong one before the environments are built
        choose_device(args)
    threads, is_deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    traces_backward = getattr(sys.modules.get("torch._dynamo.config"), "trace_autograd_ops", False)
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    keep_freed_memory()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = is_deterministic
        if "torch._dynamo.config" in sys.modules:  # CompiledStep turns this on
            torch._dynamo.config.trace_autograd_ops = traces_backward
