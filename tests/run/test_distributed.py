"""One run over several processes: it learns as one process does, and ends as one."""

import itertools
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    MAIN,
    ROOT,
    assert_one_clean_curve,
    checkpoint_of,
    continuous,
    environment,
    events_of,
    only_run,
    ppo,
    ppo_atari,
    ppo_qrnn,
    refusal,
    scalars,
    summary_of,
    tiny_args,
    tiny_flags,
)
from many import Lottery, in_ranks, rank

from cleanrl import ppo_replay, ppo_structured
from cleanrl_utils.hardware import ranks
from cleanrl_utils.run.team import Report, Team, pooled_states
from cleanrl_utils.store.checkpoint import map_tensors

SCRIPTS = {"continuous": continuous, "atari": ppo_atari, "structured": ppo_structured}


def train(name="continuous", callback=None, args=None, **flags):
    """The summary, and this process's state after its last update."""
    script, runs = SCRIPTS[name], []
    with pytest.MonkeyPatch.context() as patch:
        make_run = script.Run
        patch.setattr(script, "Run", lambda *inputs: runs.append(make_run(*inputs)) or runs[0])
        summary = script.train(args or tiny_args(script, **{"eval_episodes": 0} | flags), callback=callback)
    return summary, {key: map_tensors(part.state_dict(), torch.Tensor.numpy) for key, part in runs[0].state.items()}


def assert_equal_states(endings):
    for ending in endings:
        np.testing.assert_equal(ending.result, endings[0].result)


# Learning


def train_with_fixed_draws(name, flags):
    """Each environment gets the same noise, whichever process has it."""
    calls, envs = itertools.count(), flags["num_envs"]

    def draw(*shape):
        return ranks.own(torch.rand(envs, *shape, generator=torch.Generator().manual_seed(next(calls))))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.init, "orthogonal_", lambda weight, gain: weight.data.normal_(0, gain / 30))  # quicker
        patch.setattr(torch, "randn_like", lambda mean: draw(mean.shape[1]) - 0.5)
        patch.setattr(ppo_atari.Categorical, "sample", lambda _, logits: (draw(1) * logits.shape[1]).long())
        return train(name, **flags)


LOTTERY = {"env_id": "Lottery-v0", "log_info": ("top",), "total_timesteps": 240, "num_envs": 5}
BONUS = {"entropy_reward_scale": 0.1}
JOINT = {
    "continuous": (3, LOTTERY | BONUS | {"norm_obs": False, "target_kl": 3e-4, "update_epochs": 4}),
    "structured": (2, LOTTERY | {"env_kwargs": {"pictures": True}, "num_envs": 4, "image_features": 8}),
    "atari": (2, BONUS | {"num_envs": 2, "num_steps": 4, "total_timesteps": 16, "bfloat16": False}),
}


@pytest.mark.parametrize("name", JOINT)
def test_several_processes_make_the_gradients_and_the_logs_of_one_on_the_joint_batch(name):
    count, flags = JOINT[name][0], JOINT[name][1] | {"num_minibatches": 1}  # so that the shuffle does not matter
    alone, expected = train_with_fixed_draws(name, flags | {"runs_dir": "alone"})
    endings = in_ranks(count, train_with_fixed_draws, name, flags)
    assert_equal_states(endings)
    summary, state = endings[0].result
    assert summary["num_processes"] == count and ["Finished" in end.output for end in endings[:2]] == [True, False]
    for key in ("global_step", "train_return", "success_rate"):
        assert summary[key] == (alone[key] and pytest.approx(alone[key], rel=1e-5))
    for index, moments in expected.pop("optimizer")["state"].items():  # exp_avg is a weighted sum of the gradients
        ours = state["optimizer"]["state"][index]
        assert ours["step"] == moments["step"]
        assert np.linalg.norm(ours["exp_avg"] - moments["exp_avg"]) <= 1e-2 * np.linalg.norm(moments["exp_avg"])
    torch.testing.assert_close({key: state[key] for key in expected}, expected, rtol=1e-4, atol=1e-4)
    tags = set(events_of(alone["run_dir"]).Tags()["scalars"])
    assert set(events_of(only_run()).Tags()["scalars"]) == tags
    of_each = {"charts/SPS", "charts/simulator_share", "losses/explained_variance", "charts/top_advantage_share"}
    for tag in tags - of_each:
        np.testing.assert_allclose(scalars(only_run(), tag), scalars(alone["run_dir"], tag), 1e-3, 1e-5, err_msg=tag)


def one_gradient_step(share):
    args = tiny_args(max_grad_norm=np.inf, ent_coef=0.01)
    torch.manual_seed(0)
    agent = continuous.Agent(Lottery().observation_space, Lottery.action_space, args)
    batch = continuous.Batch(torch.randn(24, 3), torch.randn(24, 2), torch.randn(24, 4), *torch.randn(4, 24) - 2)
    optimizer = torch.optim.SGD(agent.parameters())
    metrics = continuous.gradient_step(agent, optimizer, batch, torch.tensor(share), torch.tensor(0.2), args)
    return [weight.grad.numpy() for weight in agent.parameters()], {tag: float(value) for tag, value in metrics.items()}


def own_gradient_step():
    with continuous.prepared(tiny_args(), MAIN, distributed=True):
        return one_gradient_step(ranks.own(range(2))[0] * 12 + np.arange(12))


def test_two_processes_make_one_processs_gradient():
    first, second = (ending.result for ending in in_ranks(2, own_gradient_step))
    np.testing.assert_equal(first, second)
    torch.testing.assert_close(first, one_gradient_step(np.arange(24)), rtol=1e-5, atol=1e-6)


def train_and_keep_observations(name):
    batches, normalizer = [], SCRIPTS[name].ObsNormalizer
    learn, normalizer.learn = normalizer.learn, lambda self, rows: batches.append(rows) or learn(self, rows)
    draws = []
    _, state = train(name, lambda _: draws.append(np.random.random()), **LOTTERY, env_kwargs={"offset": 1e6})
    return state, np.concatenate(batches), draws


@pytest.mark.parametrize("name", ["continuous", "structured"])
def test_the_normaliser_holds_the_moments_of_all_observations_and_each_process_has_its_own_noise(name):
    states, rows, draws = zip(*(ending.result for ending in in_ranks(2, train_and_keep_observations, name)))
    np.testing.assert_equal(*states)
    rows, moments = np.concatenate(rows), states[0]["obs_normalizer"]
    moments = {key.rpartition(".")[2]: value for key, value in moments.items()}
    assert moments["count"] == len(rows) == 245 and draws[0] != draws[1]
    np.testing.assert_allclose([moments["mean"], moments["var"]], [rows.mean(0), rows.var(0)], rtol=1e-8, atol=1e-20)


def pool_a_submodule():
    with continuous.prepared(tiny_args(), MAIN, distributed=True):
        normalizer = torch.nn.Module()
        for name in ("count", "mean", "var"):
            normalizer.register_buffer(name, torch.tensor(0.0, dtype=torch.float64))
        agent = torch.nn.ModuleDict({"actor": torch.nn.Linear(1, 1), "rnd_normalizer": normalizer})
        team = Team(Lottery(), {"agent": agent}, ranks.share)
        team.share_state()
        normalizer.count += 1
        normalizer.mean += 4 * rank()
        team.pool(Report({}, [{}], [], 0))
        return [value.item() for value in normalizer.buffers()]


def test_a_normaliser_inside_the_agent_is_pooled():
    assert [ending.result for ending in in_ranks(2, pool_a_submodule)] == [[2, 2, 4]] * 2


def train_where_only_one_is_paid():
    step = Lottery.step
    Lottery.step = lambda self, action: (step(self, action)[0], float(rank()), False, False, {})
    return train(**LOTTERY, centre_rewards=False)


def test_the_novelty_bonus_goes_by_the_rewards_of_all():
    assert_equal_states(in_ranks(2, train_where_only_one_is_paid))
    assert "charts/reward_density" not in events_of(only_run()).Tags()["scalars"]


@pytest.mark.parametrize("prefix", ["", "entries.speed."])
@pytest.mark.parametrize("counted", [int, lambda count: torch.tensor(float(count), dtype=torch.float64)])
def test_moments_are_pooled_under_any_keys_and_with_either_kind_of_count(prefix, counted):
    def state(rows):
        moments = {"count": counted(len(rows)), "mean": rows.mean(0), "var": rows.var(0, correction=0)}
        return {"nested": {prefix + key: value for key, value in moments.items()}}

    old, *new = torch.randn(12, 3, dtype=torch.float64).split([5, 3, 4])
    pooled = pooled_states(state(old), [state(torch.cat([old, rows])) for rows in new])
    torch.testing.assert_close(pooled, state(torch.cat([old, *new])))


# Starting, stopping and resuming


def stop_in_each_way():
    def second_asks(metrics):
        return rank() == 1 and metrics["global_step"] == 64

    long = {"total_timesteps": 3200, "max_episode_steps": 4, "eval_episodes": 1, "compile": True}
    ways = [{"callback": second_asks}, {"target_return": -1e6}, {"max_seconds": 1e-9}]
    return [train(**long, **way) for way in ways]


def test_all_stop_together_and_the_first_evaluates():
    endings = in_ranks(2, stop_in_each_way)
    assert_equal_states(endings)
    stops = [(summary["stop_reason"], summary["global_step"]) for summary, _ in endings[1].result]
    assert stops == [("callback", 64), ("target_return", 64), ("max_seconds", 32)]
    np.testing.assert_equal(*(state for _, state in endings[1].result[:2]))  # a seed gives one result
    assert len(list(Path("runs").iterdir())) == endings[0].output.count("Evaluation return") == 3
    assert "--compile is off" in endings[0].output and "--compile" not in endings[1].output


def resume(folder, total):
    if rank():
        os.chdir("elsewhere")  # as on a machine without the folder
    return train(args=continuous.Args(resume=folder, total_timesteps=total))


def test_a_run_resumes_with_any_number_of_processes():
    Path("elsewhere").mkdir()
    train(num_envs=4, total_timesteps=64, max_episode_steps=5)
    folder = only_run()
    for count, total in [(3, 128), (2, 192)]:
        assert_equal_states(endings := in_ranks(count, resume, str(folder), total))
        assert endings[-1].result[0]["global_step"] == total
    assert "already finished" in in_ranks(2, resume, str(folder), 192)[0].output
    summary, state = resume(str(folder), 256)
    assert summary["num_processes"] == 1 and state["optimizer"]["state"][0]["step"] == 4 * 4
    assert state["obs_normalizer"]["count"] == 256 + 4 * 4 and checkpoint_of(folder)["config"]["num_envs"] == 4
    assert_one_clean_curve(only_run(), 64)
    assert not list(Path("elsewhere").iterdir())


def train_until(victim, fate):
    """In the third rollout."""
    steps, step = itertools.count(1), Lottery.step

    def fateful_step(self, action):
        if next(steps) == 40 and rank() == victim:
            os.kill(os.getpid(), {"stop": signal.SIGTERM, "raise": 0, "kill": signal.SIGKILL}[fate])
            raise ZeroDivisionError("the simulator broke")
        return step(self, action)

    Lottery.step = fateful_step
    train(env_id="Lottery-v0", num_envs=3, total_timesteps=4800, checkpoint_interval=48 if fate == "kill" else 0)


@pytest.mark.parametrize(
    ("victim", "fate", "statuses", "status"),
    [(0, "kill", [-9, 1, 1], "running"), (1, "raise", [1, 1, 1], "failed"), (0, "stop", [143, 1, 1], "interrupted")],
)
def test_when_one_process_ends_so_do_the_others_and_the_checkpoint_is_whole(victim, fate, statuses, status):
    endings = in_ranks(3, train_until, victim, fate, statuses=statuses)
    assert ("the simulator broke" in endings.pop(victim).output) == (fate == "raise")
    assert all("lost contact" in ending.output and "Traceback" not in ending.output for ending in endings)
    assert summary_of(only_run())["status"] == status and checkpoint_of(only_run())["global_step"] == 96
    assert "torchrun --standalone --nproc-per-node 3 -m cleanrl.ppo_cont" in summary_of(only_run())["resume_command"]
    assert resume(str(only_run()), 144)[0]["status"] == "finished"


def attempt_under_torchrun(port, count, launch):
    os.environ |= {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "none"}
    os.environ |= {"TORCHELASTIC_MAX_RESTARTS": "1", "TORCHELASTIC_RESTART_COUNT": str(count)}
    os.environ["TORCHELASTIC_ERROR_FILE"] = f"logs/{launch}/attempt_{count}/{rank()}/error.json"

    def kill_once(metrics):
        if (rank(), count, metrics["global_step"]) == (1, 0, 64):
            os.kill(os.getpid(), signal.SIGKILL)

    train(callback=kill_once)


def test_a_restart_resumes_the_run_of_its_own_launch():
    server = socket.create_server(("127.0.0.1", 0))
    address = server.getsockname()
    store = torch.distributed.TCPStore(*address, is_master=True, master_listen_fd=server.detach())  # as torchrun's
    in_ranks(2, attempt_under_torchrun, store.port, 0, "none_a", statuses=[1, -9])
    assert "Resuming" in in_ranks(2, attempt_under_torchrun, store.port, 1, "none_a")[0].output
    assert summary_of(only_run())["status"] == "finished"
    assert_one_clean_curve(only_run(), 32)
    assert "Run folder" in in_ranks(2, attempt_under_torchrun, store.port, 2, "none_b")[0].output


def refusals():
    cases = [{"num_envs": 1}, {"num_minibatches": 17, "norm_adv": False}, {"seed": rank()}]
    messages = [refusal(train, **case) for case in cases]
    Lottery.action_space = continuous.gym.spaces.Box(-1, 1, (2 + rank(),))
    return [*messages, refusal(train, env_id="Lottery-v0")]


def test_bad_input_is_refused_by_all_before_there_is_a_folder():
    causes = ["--num-envs 1 is the total", "--num-minibatches 17", "differ in --seed", "other spaces"]
    for ending in in_ranks(2, refusals):
        assert all(cause in message for cause, message in zip(causes, ending.result, strict=True)), ending.result
    assert not Path("runs").exists()


def test_the_other_scripts_refuse_torchrun(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    for script in [ppo, ppo_qrnn, ppo_replay]:
        assert "trains in one process" in refusal(script.train, script.Args())
    with pytest.raises(SystemExit, match="not with torchrun"):
        runpy.run_path(str(ROOT / "cleanrl/ppo_minimal.py"), run_name="__main__")
    assert "MASTER_ADDR" in refusal(train) and not Path("runs").exists()
    monkeypatch.setenv("RANK", "two")
    assert "RANK=two" in refusal(train)


# Machines


KILLED_ONCE = """
import os, signal
from pathlib import Path
from cleanrl import ppo_continuous_action as ppo

def kill_once(metrics):
    if os.environ["RANK"] == "1" and metrics["global_step"] == 64 and not Path("struck").exists():
        Path("struck").touch()
        os.kill(os.getpid(), signal.SIGKILL)

with ppo.exit_on_error():
    print("SUMMARY", ppo.train(ppo.parse_args(ppo.Args))["eval_return"], flush=True)
    ppo.train(ppo.parse_args(ppo.Args), callback=kill_once)
"""


def new_machine(stack):
    """A network namespace, as the id of a process that holds it, and the words that enter it."""
    holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1)
    stack.enter_context(holder).stdout.readline()
    return holder.pid, ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


def test_torchrun_trains_and_restarts_across_two_network_namespaces():
    tools = all(map(shutil.which, ["ip", "unshare", "nsenter"]))
    if not tools or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and root to make network namespaces")
    Path("killed_once.py").write_text(KILLED_ONCE)
    with ExitStack() as stack:
        (_, first), (other, second) = new_machine(stack), new_machine(stack)
        subprocess.run([*first, *f"ip link add cable type veth peer name cable netns {other}".split()], check=True)
        nodes = []
        for index, enter in enumerate([first, second]):
            setup = f"link set lo up\naddress add 192.0.2.{index + 1}/24 dev cable\nlink set cable up\n"
            subprocess.run([*enter, "ip", "-batch", "-"], input=setup, text=True, check=True)
            (home := Path(f"node-{index}")).mkdir()
            line = f"-m torch.distributed.run --nnodes 2 --node-rank {index} --master-addr 192.0.2.1"
            line += " --max-restarts 1 ../killed_once.py"
            command = [*enter, sys.executable, *line.split(), *tiny_flags()]
            options = {"env": environment(GLOO_SOCKET_IFNAME="cable"), "stdout": -1, "stderr": -2, "text": True}
            nodes.append(stack.enter_context(subprocess.Popen(command, cwd=home, **options)))
            stack.callback(nodes[-1].terminate)
        outputs = [node.communicate(timeout=300)[0] for node in nodes]
    whole, cut = sorted(Path("node-0/runs").iterdir())
    assert f"{whole.name} is already finished" in outputs[0] and f"Resuming: runs/{cut.name}" in outputs[0], outputs[0]
    assert (summary_of(cut)["status"], summary_of(cut)["num_processes"]) == ("finished", 2)
    assert_one_clean_curve(cut, 32)
    assert f"SUMMARY {summary_of(whole)['eval_return']}" in outputs[1], outputs[1]
    assert not Path("node-1/runs").exists()


def train_on_gpus():
    summary = continuous.train(tiny_args(device="cuda"))
    return summary["device"], summary["num_processes"]


@pytest.mark.gpu
def test_two_processes_train_on_gpus():
    first, _ = in_ranks(2, train_on_gpus)
    assert first.result == ("cuda:0", 2)
    assert f"over {'NCCL' if torch.cuda.device_count() > 1 else 'Gloo'}" in first.output
