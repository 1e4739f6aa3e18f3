"""The choice of device and threads, and the CUDA path as far as it can be followed without a GPU."""

import json
import shutil
import subprocess
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import checkpoint_of, continuous, ppo_atari, python, same_weights, tiny_run

from cleanrl import ppo_structured
from cleanrl_utils.base import seeding
from cleanrl_utils.hardware import cores, devices
from cleanrl_utils.store.resolve import parse_args, resolve_args

HERE, TORCH = Path(__file__).parent, Path(torch.__file__).parent


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.skipif(not (TORCH / "lib/libc10.so").exists() or torch.version.cuda, reason="needs torch's CPU build")
def test_on_a_pretend_gpu_every_script_trains_as_on_the_cpu_and_each_compiled_step_is_one_graph():
    libraries = [f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    build = ["c++", "-std=c++20", "-shared", "-fPIC", HERE / "fake_cuda.cpp", f"-I{TORCH / 'include'}", *libraries]
    subprocess.run([*build, "-o", "fake_cuda.so"], check=True)
    start = "import ctypes, runpy, sys; ctypes.CDLL('./fake_cuda.so'); runpy.run_path(sys.argv[1], run_name='__main__')"
    result = python("-c", start, HERE / "fake_cuda.py")
    differences, graphs = json.loads(result.stdout.splitlines()[-1])
    assert len(differences) == 9 and max(differences.values()) < 1e-4, differences
    assert list(graphs.values()) == [1] * 6 and "without --compile" not in result.stderr, result.stderr


@pytest.fixture
def gpu(monkeypatch):
    """A machine on which a GPU is found. Nothing is moved to it."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_tried", torch.device)
    convert = torch.nn.Module.to
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, *device, **rest: self if device else convert(self, **rest))
    devices._gpu_works.cache_clear()
    yield
    devices._gpu_works.cache_clear()


def placed(flags, script=continuous, simulator="cpu"):
    args = resolve_args(parse_args(script.Args, f"--num-threads 3 {flags}".split()), script.__file__)
    spaces = gym.spaces.Box(-1, 1, (17,)), gym.spaces.Box(-1, 1, (6,))
    if script is ppo_atari:
        spaces = gym.spaces.Box(0, 255, (4, 84, 84), "uint8"), gym.spaces.Discrete(4)
    agent = script.Agent(*spaces, args)
    return agent, args, devices.place(agent, args, simulator).type


@pytest.mark.parametrize(
    ("flags", "options", "device", "threads"),
    [
        ("", {}, "cpu", 1),
        ("--cuda", {}, "cuda", 1),
        ("--device cuda:1", {}, "cuda", 1),
        ("", {"simulator": "cuda:0"}, "cuda", 1),
        ("--hidden-sizes 256 256", {}, "cpu", 1),
        ("--hidden-sizes 512 512 --no-cuda", {}, "cpu", 3),
        ("--hidden-sizes 1024 1024", {}, "cuda", 3),
        ("--num-envs 1024", {}, "cuda", 3),
        ("", {"script": ppo_atari}, "cuda", 3),
        ("--no-cuda", {"script": ppo_atari}, "cpu", 3),
    ],
)
def test_the_work_chooses_the_device_and_the_threads(gpu, flags, options, device, threads):
    assert (placed(flags, **options)[2], torch.get_num_threads()) == (device, threads)


def test_a_large_table_is_no_work(gpu):
    assert devices.place(torch.nn.Embedding(100_000, 32), continuous.Args()).type == "cpu"


def test_it_says_why_a_gpu_is_left_idle(gpu):
    assert "too small" in devices.why_there(*placed("")[:2], "cpu")


def test_a_gpu_without_kernels_costs_one_line(gpu, monkeypatch, capsys):
    def fail(_device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice")

    monkeypatch.setattr(devices, "_tried", fail)
    assert [placed("--cuda")[2], placed("", ppo_atari)[2]] == ["cpu", "cpu"]
    (line,) = capsys.readouterr().err.splitlines()
    assert "no kernel image" in line


def test_on_mps_the_weights_are_contiguous(gpu):
    assert not all(weights.is_contiguous() for weights in placed("", ppo_atari)[0].parameters())
    assert all(tensor.is_contiguous() for tensor in placed("--device mps", ppo_atari)[0].state_dict().values())


def test_moments_that_another_device_stored_in_its_own_order_resume_alike():
    folder = tiny_run(ppo_structured, env_id="CameraReach-v0", total_timesteps=32)
    checkpoint = checkpoint_of(folder)
    for moments in checkpoint["optimizer"]["state"].values():
        moments.update({name: tensor.contiguous() for name, tensor in moments.items()})
    (other := Path("other")).mkdir()
    torch.save(checkpoint, other / "checkpoint.pt")
    for each in (folder, other):
        ppo_structured.train(ppo_structured.Args(resume=str(each), total_timesteps=64))
    assert same_weights(folder, other)


def test_the_generator_of_mps_is_saved_and_restored(monkeypatch):
    restored = []
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: torch.tensor([7]))
    monkeypatch.setattr(torch.mps, "set_rng_state", restored.append)
    seeding.set_random_states(checkpoint_of(tiny_run())["random_states"])
    assert restored[-1].tolist() == [7]


def test_the_default_number_of_cores_grows_with_the_environments(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cores, "available_cores", lambda: 32)
    assert [cores.thread_count(continuous.Args(num_envs=count)) for count in (2, 16, 64, 4096)] == [4, 4, 16, 32]
