"""Compile a script's gradient step (loss, backward pass, clipping and Adam) into one graph."""

import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cleanrl_utils.base.errors import first_line, warn
from cleanrl_utils.base.files import cache_folder
from cleanrl_utils.base.progress import say
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.hardware.flat_adam import FlatAdam

BREAK_EVEN_STEPS = 20_000  # gradient steps that repay a first, uncached compilation; see docs/speed.md

Metrics = dict[str, Tensor]


def repays_compiling(args: ScriptArgs) -> bool:
    return args.num_iterations * args.update_epochs * args.num_minibatches >= BREAK_EVEN_STEPS


class CompiledStep:
    """Calls `step(agent, optimizer, ...)`, compiled from the second call on. The first creates Adam's state.

    A script may pass its `args`, which make no difference.
    """

    def __init__(self, step: Callable[..., Metrics], args: ScriptArgs | None = None) -> None:
        self._eager = step
        self._adam: FlatAdam | None = None
        self._leader = self  # of the steps that are compiled together
        self._has_begun = self._has_failed = False

    def __call__(self, agent: torch.nn.Module, optimizer: torch.optim.Optimizer, *inputs: Any) -> Metrics:
        if self._leader._has_failed or not optimizer.state:
            return self._eager(agent, optimizer, *inputs)
        try:
            return self._call_compiled(agent, optimizer, *inputs)
        except Exception as error:  # a fault in the step itself comes up again in the eager call
            warn(f"Training without --compile, which cannot work here ({first_line(error)[:200]}).")
            self._leader._has_failed = True
            return self._eager(agent, optimizer, *inputs)

    def _compile(self, adam: FlatAdam) -> None:
        if not self._leader._has_begun:
            self._leader._has_begun = True
            say("Compiling the update. Later runs of the same sizes reuse it; --no-compile skips it.")
            _keep_cache_between_boots()
            _trace_norms_one_by_one()
            torch.compiler.reset()  # or a process that trains many agents would meet the limit on recompiling
        adam.zero_grad()
        self._on_gpu = adam.tensors()[0].is_cuda
        options: dict[str, Any] = {
            "fallback_random": True,  # the same random numbers as without compiling
            "cpp.use_decompose_tanh": True,  # tanh by way of exp, which is several times faster on a CPU
            "size_asserts": False,  # the guards have checked every size already
            "triton.cudagraphs": self._on_gpu,
        }
        self._compiled = torch.compile(self._eager, fullgraph=True, dynamic=False, options=options)
        # Neither has a public name. Should one go, the run says so and trains without compiling.
        torch._dynamo.config.trace_autograd_ops = True  # follow loss.backward()
        for tensor in adam.tensors():
            torch._dynamo.mark_static_address(tensor)  # lets a CUDA graph update it in place

    def _call_compiled(self, agent: torch.nn.Module, optimizer: torch.optim.Optimizer, *inputs: Any) -> Metrics:
        if self._adam is None or not self._adam.stands_for(optimizer):
            self._adam = FlatAdam(optimizer)
            self._compile(self._adam)
        self._adam.take_rates()
        if self._on_gpu:
            torch.compiler.cudagraph_mark_step_begin()
            metrics = self._compiled(agent, self._adam, *inputs)
            return {tag: value.clone() for tag, value in metrics.items()}  # the next replay overwrites its outputs
        return self._compiled(agent, self._adam, *inputs)


def compiled_together(steps: Sequence[Callable[..., Metrics]]) -> list[Callable[..., Metrics]]:
    """For a script with several optimisers. Compiled apart, each step would throw away the graphs of the others."""
    compiled = [CompiledStep(step) for step in steps]
    for step in compiled:
        step._leader = compiled[0]
    return [*compiled]


@functools.cache
def _trace_norms_one_by_one() -> None:
    """The compiler can fuse these, but not the batched call that gradient clipping makes. That saves a tenth."""

    @torch.compiler.substitute_in_graph(torch.nn.utils.get_total_norm)
    def total_norm(tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: Any = None) -> Any:
        tensors = [tensors] if torch.is_tensor(tensors) else tensors
        norms = [torch.linalg.vector_norm(tensor, norm_type) for tensor in tensors]
        total = torch.linalg.vector_norm(torch.stack(norms), norm_type)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError("the gradient's norm is not finite")
        return total


def _keep_cache_between_boots() -> None:
    """torch keeps compiled code in the temporary folder, and sets this variable to that if no one else has."""
    folder = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
    if not folder.name or (folder.name.startswith("torchinductor_") and folder.parent == Path(tempfile.gettempdir())):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "inductor")
