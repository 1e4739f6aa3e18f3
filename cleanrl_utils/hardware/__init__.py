"""Choose the device and the number of cores."""

import ctypes
import functools
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from cleanrl_utils.base.errors import UsageError, first_line, warn
from cleanrl_utils.base.jobs import available_cores
from cleanrl_utils.config.run_args import ScriptArgs

DEFAULT_MAX_THREADS = 4
ENVS_FOR_A_CORE = 4  # with fewer, a worker's share of a fast simulator is no longer than waking it
# The work of a gradient step, as weights x minibatch rows. The main script's default has about 3e6.
LARGE_WORK = 1e8  # two layers of 256 have a third of this, and lose speed on two threads


def thread_count(args: ScriptArgs) -> int:
    """--num-threads, or else the launcher's share in OMP_NUM_THREADS, or else as many cores as can be kept busy."""
    if args.num_threads:
        return args.num_threads
    share = os.environ.get("OMP_NUM_THREADS", "")
    useful = max(DEFAULT_MAX_THREADS, args.num_envs // ENVS_FOR_A_CORE)
    return min(available_cores(), int(share) if share.isdigit() and int(share) else useful)


def _tried(device: str) -> torch.device:
    return torch.tensor([0.0], device=device).add(1).cpu().to(device).device


@functools.cache
def _gpu_works() -> bool:
    try:
        _tried("cuda")
    except Exception as error:  # such as a GPU older or newer than all that this torch has kernels for
        warn(f"Training on the CPU, because this torch cannot use the GPU ({first_line(error)[:200]}).")
        return False
    return True


def choose_device(args: ScriptArgs) -> torch.device:
    """--device, or else a GPU if one is allowed and works."""
    if args.device is None:
        return torch.device("cuda" if args.cuda and torch.cuda.is_available() and _gpu_works() else "cpu")
    try:
        return _tried(args.device)
    except Exception as error:  # torch raises four different types, by device
        raise UsageError(
            f"--device {args.device} cannot be used ({first_line(error)}). Leave the flag out, or give --device cpu."
        ) from None


def _work(agent: nn.Module, args: ScriptArgs) -> float:
    if any(isinstance(module, nn.Conv2d) for module in agent.modules()):
        return math.inf  # each weight is used at every pixel
    layers = (module for module in agent.modules() if not isinstance(module, nn.Embedding))  # that only looks up
    learned = (weights for layer in layers for weights in layer.parameters(False) if weights.requires_grad)
    return sum(weights.numel() for weights in learned) * args.minibatch_size


def _wish_for_a_gpu(agent: nn.Module, args: ScriptArgs, simulator: str) -> str | None:
    """Each step's trip to a GPU and back costs more than a small network takes on a CPU."""
    work = _work(agent, args)
    reasons = {
        "--cuda asks for it": "cuda" in args._given and not args.config,
        "the simulator is on a GPU": simulator != "cpu",
        "convolutions gain from a GPU": work == math.inf,
        "networks and minibatches this large gain from a GPU": work >= LARGE_WORK,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def place(agent: nn.Module, args: ScriptArgs, simulator: str = "cpu") -> torch.device:
    """Move the agent to the device that suits its work, and return that. `simulator` is where the physics runs."""
    torch.set_num_threads(thread_count(args) if _work(agent, args) >= LARGE_WORK else 1)
    device = choose_device(args) if args.device or _wish_for_a_gpu(agent, args, simulator) else torch.device("cpu")
    if device.type == "mps":  # there torch 2.13 may misread weights that are stored channels last
        for tensor in (*agent.parameters(), *agent.buffers()):
            tensor.data = tensor.data.contiguous()
    agent.to(device)
    return device


def why_there(agent: nn.Module, args: ScriptArgs, simulator: str) -> str:
    """The reason for the device that the agent is on."""
    if args.device or not args.cuda:
        return f"{'--device' if args.device else '--no-cuda'} asks for it"
    wish = _wish_for_a_gpu(agent, args, simulator)
    if next(agent.parameters()).is_cuda:
        return wish or "this script uses a GPU where there is one"
    if wish or not torch.cuda.is_available():
        return "no usable CUDA GPU was found"
    return "the work is too small to gain from the GPU; --cuda uses it anyway"


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether this is a CPU with bfloat16 instructions. Without them bfloat16 is many times slower than float32."""
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def keep_freed_memory() -> None:
    """Stop glibc from handing every large tensor back to the kernel, only to fault the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


def configure_torch(args: ScriptArgs) -> None:
    """A small network is fastest on one thread, which also makes its result independent of --num-threads."""
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    keep_freed_memory()
    if args.device:  # refuse a wrong one before the environments are built
        choose_device(args)


@contextmanager
def torch_as_found() -> Iterator[None]:
    """Undo `configure_torch` and `place` when the block ends."""
    threads, is_deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    traces_backward = getattr(sys.modules.get("torch._dynamo.config"), "trace_autograd_ops", False)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = is_deterministic
        if "torch._dynamo.config" in sys.modules:  # CompiledStep turns this on
            torch._dynamo.config.trace_autograd_ops = traces_backward
