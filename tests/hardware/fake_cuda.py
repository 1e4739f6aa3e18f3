"""Train every script on a pretend GPU. Run it with fake_cuda.cpp preloaded; it prints its findings as JSON.

Its tensors say that they are on cuda:0, keep their numbers on the CPU, and refuse what CUDA refuses: meeting a CPU
tensor, and being read by NumPy.
"""

import copy
import json
from contextlib import nullcontext
from unittest import mock

import torch
from helpers import continuous, ppo, ppo_atari, ppo_qrnn, tiny_args
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from cleanrl import ppo_replay, ppo_structured
from cleanrl_utils.hardware.compiling import CompiledStep

CUDA, CPU, aten = torch.device("cuda", 0), torch.device("cpu"), torch.ops.aten
SHORT = {"num_steps": 4, "num_minibatches": 1, "total_timesteps": 8, "max_episode_steps": 3}
TAKE_CPU_INDICES = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset(), "dtype": numbers.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, numbers.shape, device=CUDA, **layout)
        self.numbers = numbers
        return self

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("a tensor on the GPU was read by NumPy")
        return self.numbers.detach().numpy().copy()

    def tolist(self):
        return self.numbers.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    is_in = any(isinstance(tensor, OnGpu) for tensor in tensors)
    is_out = kwargs["device"].type == "cuda" if kwargs.get("device") else is_in
    if not (is_in or is_out):
        return func(*args, **kwargs)
    checked = [args[0], *args[2:3]] if func in TAKE_CPU_INDICES else [] if func == aten.copy_.default else tensors
    if is_in and any(not isinstance(tensor, OnGpu) and tensor.ndim for tensor in checked):
        raise RuntimeError(f"{func} was given tensors on two devices")
    plain_args, plain_kwargs = tree_map_only(OnGpu, lambda tensor: tensor.numbers, (args, kwargs))
    result = func(*plain_args, **plain_kwargs | ({"device": CPU} if "device" in kwargs else {}))
    if not is_out:
        return result
    return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, OnGpu, result))


class PretendGpu(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def trains_as_on_the_cpu(script, **flags):
    """Train, evaluate, resume and act on each device. Returns the largest difference in the weights."""
    weights, args = [], tiny_args(script, **SHORT, **flags)
    for args.device, mode in (("cpu", nullcontext()), ("cuda", PretendGpu())):
        with mode:
            folder = script.train(args)["run_dir"]
            assert script.train(script.Args(resume=folder, total_timesteps=16))["device"].startswith(args.device)
            policy = script.load_policy(folder).to(args.device)
            with script.make_env(args) as env:  # under inference_mode, operations would reach `dispatch` undivided
                type(policy).act.__wrapped__(policy, env.reset(seed=0)[0], deterministic=False)
        weights.append(torch.cat([each.flatten() for each in script.load_policy(folder).parameters()]))
    return (weights[0] - weights[1]).abs().max().item()


def graphs_of(script, name, **flags):
    """How many graphs the compiler is given for a step of this script, on torch's own fake CUDA tensors."""
    with mock.patch.object(script, name, wraps=getattr(script, name)) as step:
        script.train(tiny_args(script, eval_episodes=0, **SHORT, **flags))
    agent, optimizer, *inputs = step.call_args.args
    mode, graphs, compile = FakeTensorMode(), [], torch.compile

    def faked(tensor):
        with mode:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)
            return torch.nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else fake

    def count(graph, _inputs):
        graphs.append(graph)
        return graph

    tensors = tree_leaves([*agent.parameters(), *agent.buffers(), *optimizer.state.values(), inputs])
    fakes = {id(tensor): faked(tensor) for tensor in tensors if torch.is_tensor(tensor)}
    agent, optimizer, inputs = copy.deepcopy((agent, optimizer, inputs), fakes)
    compiled = CompiledStep(getattr(script, name))
    with mode, mock.patch("torch.compile", lambda step, options, **rest: compile(step, backend=count, **rest)):
        for rate in (1e-3, 2e-3):
            optimizer.param_groups[0]["lr"] = rate
            assert all(value.is_cuda for value in compiled(agent, optimizer, *inputs).values())
    return len(graphs)


if __name__ == "__main__":
    torch.cuda._lazy_init = lambda: None
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(device=...) then goes through the dispatcher
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a CPU Parameter cannot become an OnGpu
    pixels = {"env_id": "PixelCueRecall-v0", "bfloat16": False}
    structured = {"env_id": "structured_envs:Everything", "ignore_keys": ("note",)}
    replay = {"env_id": "Pendulum-v1", "learning_starts": 8, "bfloat16": False}
    differences = {
        "discrete": trains_as_on_the_cpu(ppo),
        "continuous": trains_as_on_the_cpu(continuous, constraint=("clip", "kl", "opt"), entropy_reward_scale=0.1),
        "sparse": trains_as_on_the_cpu(continuous, env_id="benchmark.diagnosis.faulty:Unpaid-v0"),
        "atari": trains_as_on_the_cpu(ppo_atari, bfloat16=False),
        "qrnn": trains_as_on_the_cpu(ppo_qrnn),
        "qrnn on pixels": trains_as_on_the_cpu(ppo_qrnn, **pixels),
        "structured": trains_as_on_the_cpu(ppo_structured, **structured),
        "replay": trains_as_on_the_cpu(ppo_replay, **replay, principal_axes=False),
        # With more inputs than there are rows, most of a layer's axes are arbitrary, and rounding picks them.
        "replay along axes": trains_as_on_the_cpu(ppo_replay, **replay, critic_sizes=(3,)),
    }
    graphs = {
        "continuous": graphs_of(continuous, "gradient_step"),
        "discrete": graphs_of(ppo, "gradient_step"),
        "qrnn": graphs_of(ppo_qrnn, "gradient_step", rnn_layers=1),
        "atari": graphs_of(ppo_atari, "gradient_step", bfloat16=False),
        "replay's actor": graphs_of(ppo_replay, "gradient_step", **replay),
        "replay's critic": graphs_of(ppo_replay, "critic_step", **replay),
    }
    print(json.dumps([differences, graphs]))
