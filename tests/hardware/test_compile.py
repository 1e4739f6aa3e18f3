"""--compile gives the eager result, and gets out of the way where it cannot work."""

import copy
import shutil

import pytest
import torch
from helpers import (
    MAIN,
    SCRIPTS,
    checkpoint_of,
    continuous,
    environment,
    only_run,
    python,
    tiny_flags,
    tiny_run,
)

from cleanrl import ppo_structured
from cleanrl_utils.hardware.compiling import CompiledStep, repays_compiling
from cleanrl_utils.hardware.flat_adam import FlatAdam

VARIANTS = {"constraint": ("clip", "kl", "opt"), "barron_alpha_c": (1.5, 1), "rpo_alpha": 0.1, "clip_vloss": True}


def assert_same_training(first, second, atol):
    """Adam's first moment is a running mean of the gradients, so this compares them too."""
    one, other = checkpoint_of(first), checkpoint_of(second)
    torch.testing.assert_close(one["agent"], other["agent"], atol=atol, rtol=1e-4)
    torch.testing.assert_close(one["optimizer"]["state"], other["optimizer"]["state"], atol=atol, rtol=1e-3)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_compiled_update_is_one_graph_with_the_eager_gradients(capsys):
    flags = {"anneal_clip": True, "hidden_sizes": (16,), "max_grad_norm": 0.1, **VARIANTS}
    torch._dynamo.utils.counters.clear()
    compiled = tiny_run(compile=True, **flags)
    assert "without --compile" not in capsys.readouterr().err
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1  # although the rate and the clip range change
    assert_same_training(compiled, tiny_run(compile=False, **flags), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppo", {"env_id": "Taxi-v4", "hidden_sizes": (8,)}),
        ("ppo_qrnn", {"rnn_layers": 1, "rnn_size": 4}),
        ("ppo_qrnn", {"rnn_layers": 1, "env_id": "own_envs:Clocks", "env_kwargs": {"masks": False}}),  # idle steps
    ],
    ids=str,
)
def test_the_other_scripts_steps_are_one_graph_too(name, flags, monkeypatch, capsys):
    compile, script = torch.compile, SCRIPTS[name]
    monkeypatch.setattr(torch, "compile", lambda step, options, **rest: compile(step, backend="eager", **rest))
    compiled = tiny_run(script, compile=True, **flags)
    assert "without --compile" not in capsys.readouterr().err
    assert_same_training(compiled, tiny_run(script, compile=False, **flags), atol=1e-5)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_flat_adam_makes_the_steps_of_torch_and_keeps_its_state(kind):
    networks = [torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)]
    networks.append(copy.deepcopy(networks[0]))
    theirs, ours = (kind(each.parameters(), weight_decay=0.1, eps=1e-3, fused=True) for each in networks)
    flat = ours
    for step in range(6):
        images = torch.randn(4, 2, 3, 3)
        for network, optimizer in zip(networks, (theirs, ours)):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            optimizer.zero_grad()
            network(images).square().mean().backward()
        if step == 1:
            flat = FlatAdam(ours)
        if 1 <= step < 5:
            flat.take_rates()
        (flat if step < 5 else ours).step()  # the last is torch's again, as after a failure of the compiler
        theirs.step()
    torch.testing.assert_close(*(network.state_dict() for network in networks))
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


class Extended(torch.nn.Module):
    """What a user may make of an agent: a normaliser inside it, and networks that learn only at times."""

    def __init__(self):
        super().__init__()
        self.body, self.late, self.seldom, self.added = (torch.nn.Linear(2, 1) for _ in range(4))
        self.mean, self.scale = (torch.nn.Buffer(torch.ones(2, dtype=torch.float64)) for _ in range(2))


def extended_step(agent, optimizer, rows, names):
    rows = ((rows - agent.mean) / agent.scale).float()
    loss = sum(getattr(agent, name)(rows).square().mean() for name in names)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"loss": loss.detach()}


def test_a_compiled_step_trains_all_that_the_optimiser_holds_and_follows_the_buffers(monkeypatch, capsys):
    compile = torch.compile
    monkeypatch.setattr("torch._dynamo.config.trace_autograd_ops", False)  # as it is to be left
    monkeypatch.setattr(torch, "compile", lambda step, options, **rest: compile(step, backend="eager", **rest))
    uses = [("body", "seldom")] * 3 + [("body", "late")] + [("body", "seldom", "late", "added")] * 2
    rows, first, results = torch.randn(len(uses), 8, 2), Extended(), []
    for step in (extended_step, CompiledStep(extended_step)):
        agent = copy.deepcopy(first)
        groups = [[*agent.body.parameters(), *agent.seldom.parameters()], [*agent.late.parameters()]]
        optimizer = torch.optim.Adam([{"params": group} for group in groups], lr=0.1, fused=True)
        for index, names in enumerate(uses):
            if index == 4:
                optimizer.add_param_group({"params": agent.added.parameters(), "lr": 0.03})
            agent.mean.add_(0.5)
            agent.scale = agent.scale * 1.5
            step(agent, optimizer, rows[index], names)
        results.append([agent.state_dict(), optimizer.state_dict()["state"]])
    assert "without --compile" not in capsys.readouterr().err
    torch.testing.assert_close(*results)
    assert not any(map(torch.equal, first.parameters(), agent.parameters()))


def test_without_a_compiler_it_says_so_in_one_line_and_trains(tmp_path):
    variables = environment(CXX=str(tmp_path / "no-compiler"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    result = python(MAIN, *tiny_flags(hidden_sizes=4, max_episode_steps=8), "--compile", env=variables)
    assert len(result.stderr.splitlines()) == 1 and "without --compile" in result.stderr
    assert_same_training(only_run(), tiny_run(hidden_sizes=(4,), max_episode_steps=8), atol=0)


def test_auto_decides_from_the_flags_and_is_recorded():
    assert repays_compiling(continuous.Args(total_timesteps=5_000_000))
    assert not repays_compiling(continuous.Args(total_timesteps=200_000))
    assert checkpoint_of(tiny_run())["config"]["compile"] is False


@pytest.mark.gpu
@pytest.mark.parametrize("script", [*SCRIPTS.values(), ppo_structured])
def test_cuda_trains_resumes_and_writes_cpu_checkpoints(script):
    task = {"env_id": "Taxi-v4"} if script is ppo_structured else {}
    folder = tiny_run(script, cuda=True, max_episode_steps=8, **task)
    assert script.train(script.Args(resume=str(folder), total_timesteps=192, cuda=True))["device"].startswith("cuda")
    assert all(value.is_cpu for value in checkpoint_of(folder)["agent"].values())


@pytest.mark.gpu
def test_cuda_graphs_give_the_eager_result_and_fresh_noise(monkeypatch, capsys):
    noise, collect = [], continuous.collect_rollout

    def spy(agent, *args):
        rollout = collect(agent, *args)
        noise.append((rollout.actions - agent.actor(rollout.obs[:-1])) / agent.distribution.logstd.exp())
        return rollout

    monkeypatch.setattr(continuous, "collect_rollout", spy)
    torch._dynamo.utils.counters.clear()
    compiled = tiny_run(cuda=True, compile=True)
    assert "without --compile" not in capsys.readouterr().err
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert (noise[1] - noise[2]).abs().mean() > 0.5 and (noise[2][0] - noise[2][1:]).abs().mean() > 0.3
    assert_same_training(compiled, tiny_run(cuda=True, compile=False), atol=1e-4)
