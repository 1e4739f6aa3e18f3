"""Choose the device, and torch's number of threads, by the work that a network makes."""

import functools
import math

import torch
from torch import nn

from cleanrl_utils.base.errors import UsageError, first_line, warn
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.hardware.cores import thread_count

# The work of a gradient step, as weights x minibatch rows. The main script's default has about 3e6.
LARGE_WORK = 1e8  # two layers of 256 have a third of this, and lose speed on two threads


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
