"""Evaluating, recording, exporting and publishing trained policies."""

import json
import shlex
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from helpers import (
    MAIN,
    ROOT,
    SCRIPTS,
    checkpoint_of,
    continuous,
    environment,
    only_run,
    ppo,
    ppo_atari,
    ppo_qrnn,
    python,
    refusal,
    summary_of,
    tiny_flags,
    tiny_run,
)
from PIL import Image
from stand_ins import Hub, serving

from cleanrl_utils import evaluate, export, render
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.policy import hub
from cleanrl_utils.policy.evaluation import episode_seeds
from cleanrl_utils.spaces.encoded import describe_space


def call(module, line):
    return getattr(module, module.__name__.split(".")[1])(parse_flags(module.Args, shlex.split(line)))


@pytest.mark.parametrize("script", SCRIPTS.values())
def test_a_moved_and_renamed_checkpoint_evaluates_as_it_did(script):
    folder = tiny_run(script, total_timesteps=32, eval_episodes=2, eval_max_steps=80, max_episode_steps=75)
    shutil.move(folder / "checkpoint.pt", "my policy.bin")
    result = call(evaluate, "'my policy.bin' --episodes 2")
    assert (result.mean, result.std) == (summary_of(folder)["eval_return"], summary_of(folder)["eval_return_std"])


def test_a_checkpoint_from_a_gpu_opens_without_one(monkeypatch):
    folder = tiny_run(env_kwargs={"g": 3.0})
    checkpoint = checkpoint_of(folder)
    checkpoint["config"] |= {"device": "cuda:3", "cuda": True}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(checkpoint, "gpu.pt")
    assert call(evaluate, "gpu.pt --episodes 1").mean == summary_of(folder)["eval_return"]
    assert call(evaluate, "gpu.pt --episodes 1 --no-stored-kwargs").mean != summary_of(folder)["eval_return"]


def test_the_commands_say_when_best_pt_scored_more_than_the_last_checkpoint(capsys):
    folder = tiny_run(eval_interval=32)
    best, last = checkpoint_of(folder, "best.pt"), checkpoint_of(folder)
    torch.save(best | {"global_step": 32, "metrics": {"eval_return": -138.0}}, folder / "best.pt")
    for score, step, is_said in [(-935.0, 96, True), (-100.0, 96, False), (-100.0, 64, True)]:
        torch.save(last | {"metrics": {"eval_return": score, "eval_step": step}}, folder / "checkpoint.pt")
        call(evaluate, f"{folder} --episodes 1")
        said = capsys.readouterr().err
        assert ("-138" in said and str(folder / "best.pt") in said) == is_said
        assert ("-935" in said, "was not evaluated" in said) == (score == -935, step == 64)
    call(evaluate, f"{folder}/best.pt --episodes 1")
    assert not capsys.readouterr().err


def test_seeds_sampling_and_the_step_cap():
    folder = tiny_run()
    lines = ["", "", "--seed 2", "--no-deterministic", "--no-deterministic"]
    plain, again, other, sampled, resampled = (call(evaluate, f"{folder} {line}").returns for line in lines)
    assert plain == again and sampled == resampled and len({*plain, *other, *sampled}) == 30
    assert call(evaluate, f"{tiny_run(env_id='Counter-v0')} --max-steps 7 --episodes 2").returns == [7, 7]


def test_evaluation_carries_the_recurrent_state():
    folder, env = tiny_run(ppo_qrnn, learning_rate=0.05), gym.make("PendulumNoVel-v1")
    policy, (seed,), total = ppo_qrnn.load_policy(folder), episode_seeds(1, 1), 0
    obs, state = env.reset(seed=seed)[0], policy.initial_state(1)
    for _ in range(10):
        action, state = policy(torch.tensor(obs[None]), state)
        obs, reward, *_ = env.step(action[0].numpy())
        total += reward
    assert summary_of(folder)["eval_return"] == pytest.approx(total, rel=1e-7) and state.any()


def test_nothing_that_a_checkpoint_names_is_imported():
    checkpoint = checkpoint_of(tiny_run())
    Path("planted.py").write_text("open('ran', 'w')")
    for changes, cause in [
        ({"config": checkpoint["config"] | {"env_id": "planted:Pendulum-v1"}}, "--env-id"),
        ({"script": "planted", "script_sha256": ""}, "--script"),
        ({"script_is_builtin": False, "script_sha256": ""}, "--script"),
        ({"agent": {}}, "damaged"),
    ]:
        torch.save(checkpoint | changes, "x.pt")
        assert cause in refusal(call, evaluate, "x.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("module", "line", "cause"),
    [
        (evaluate, "--episodes 0", "--episodes"),
        (evaluate, "--script nowhere.py", "not a Python file"),
        (evaluate, "--env-id MountainCarContinuous-v0", "was trained for"),
        (render, "--out x.avi", ".mp4"),
        (render, "--out x.html", ".mp4"),
        (render, "--out x.png", "pixels"),
        (render, "--out x.mp4 --rollout-mode live", ".ipynb"),
        (export, "--out x.pt", ".onnx"),
    ],
)
def test_bad_input(module, line, cause):
    assert cause in refusal(call, module, f"{tiny_run()} {line}") and not list(Path().glob("x*"))


@pytest.mark.parametrize(
    ("module", "extra", "line"), [("onnx", "export", ""), ("huggingface_hub", "hub", "--upload-model")]
)
def test_a_missing_extra_names_its_install_command(module, extra, line, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    message = refusal(call, export, f"{tiny_run()} {line}")
    assert f'pip install -e ".[{extra}]"' in message and f'pip install "cleanrl-ppo[{extra}]"' in message


def test_videos_and_overwriting():
    folder = tiny_run()
    call(render, f"{folder} --out 'a b/x.mp4' --episodes 2 --max-steps 5 --video-size 101")
    assert imageio_ffmpeg.count_frames_and_secs("a b/x.mp4") == (12, 0.6)  # at Pendulum's 20 steps a second
    before = Path("a b/x.mp4").read_bytes()
    assert (
        "--overwrite" in refusal(call, render, f"{folder} --out 'a b/x.mp4'")
        and Path("a b/x.mp4").read_bytes() == before
    )
    call(render, f"{folder} --out 'a b/x.mp4' --overwrite --max-steps 2")
    assert imageio_ffmpeg.count_frames_and_secs("a b/x.mp4")[0] == 3
    python("-m", "cleanrl_utils.render", folder, "--out", "x.gif", "--video-size", 64, "--video-stride", 2)
    assert (Image.open("x.gif").n_frames, Image.open("x.gif").size) == (6, (64, 64))


def test_pong_has_a_video_and_no_3d_page():
    folder = tiny_run(ppo_atari, total_timesteps=32, eval_episodes=0)
    assert ".mp4" in refusal(call, render, f"{folder} --out x.html")
    call(render, f"{folder} --out x.gif")
    assert Image.open("x.gif").size == (160, 210)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (continuous, {"env_id": "Target-v0", "env_kwargs": {"low": 1, "high": 3, "shape": [2, 3]}}),
        (ppo, {"env_id": "Match-v0", "env_kwargs": {"multi": True}}),
        (ppo_atari, {"total_timesteps": 32, "cnn_kind": "grouped"}),
        (ppo_qrnn, {"rnn": "lstm"}),
        (ppo_qrnn, {"rnn": "none"}),
        (ppo_qrnn, {"env_id": "PixelCueRecall-v0"}),
    ],
)
def test_onnx_gives_the_same_actions(script, flags):
    pytest.importorskip("onnxscript", reason="needs the export extra")
    import onnx
    import onnxruntime

    folder, rng = tiny_run(script, eval_episodes=0, **flags), np.random.default_rng(0)
    call(export, f"{folder} --out x.onnx")
    session, policy = onnxruntime.InferenceSession("x.onnx"), script.load_policy(folder)
    feed = {}
    for entry in session.get_inputs():
        shape = (100, *entry.shape[1:])
        feed[entry.name] = (
            rng.integers(256, size=shape, dtype="uint8")
            if "uint8" in entry.type
            else rng.normal(0, 3, shape).astype("f")
        )
    expected = policy(*map(torch.tensor, feed.values()))
    for ours, theirs in zip(expected if script is ppo_qrnn else [expected], session.run(None, feed), strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-5, rtol=0)
    assert str(ROOT).encode() not in Path("x.onnx").read_bytes()
    graph = onnx.shape_inference.infer_shapes(onnx.load("x.onnx"), strict_mode=True).graph
    types = {value.type.tensor_type.elem_type for value in graph.value_info} | {t.data_type for t in graph.initializer}
    assert onnx.TensorProto.FLOAT in types and onnx.TensorProto.DOUBLE not in types


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_onnx_standardises_a_large_and_almost_constant_input_without_float64():
    pytest.importorskip("onnxscript", reason="needs the export extra")

    class Standardise(torch.nn.Module):
        def forward(self, obs, deterministic):
            return ((obs - self.mean) / 1e-4 + obs / self.unit).float()

    policy, inputs = Standardise(), {"obs": torch.full((2, 1), 1000.0)}
    policy.mean = torch.nn.Buffer(torch.tensor([1000.00002], dtype=torch.float64))  # as float32, this is 1000
    policy.unit = torch.nn.Buffer(torch.tensor([torch.inf], dtype=torch.float64))  # of an input that never changed
    space = describe_space(gym.spaces.Box(-1, 1, (1,)))
    stored = {"config": {"critic_only_keys": [], "wrappers": {}}, "spaces": {"observation": space, "action": space}}
    deployed = export.DeployedFlat(policy, stored, named=False)
    assert deployed(inputs["obs"])[0][0].item() == pytest.approx(-0.2)
    assert export.largest_error(export.to_onnx(deployed, inputs), deployed, inputs) < 1e-6


@pytest.mark.parametrize("status", [401, 503])
def test_a_token_that_the_hub_refuses_stops_a_run_and_a_hub_that_is_down_does_not(status, monkeypatch, capsys):
    library = pytest.importorskip("huggingface_hub", reason="needs the hub extra")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        api = library.HfApi(f"http://127.0.0.1:{server.server_port}", token="hf_stand_in")
        monkeypatch.setenv("HF_TOKEN", "hf_stand_in")
        monkeypatch.setattr(library, "HfApi", lambda: api)
        if status == 401:
            assert "refuses your token" in refusal(tiny_run, upload_model=True) and not Path("runs").exists()
        else:
            hub.check_login()
            assert "could not be checked" in capsys.readouterr().err
    monkeypatch.setattr(library, "get_token", lambda: None)
    assert "needs a Hugging Face token" in refusal(tiny_run, upload_model=True)


def test_upload_publishes_the_checkpoint_and_a_card(tmp_path):
    pytest.importorskip("huggingface_hub", reason="needs the hub extra")
    with serving(server := Hub()) as server.address:
        variables = environment(
            HF_ENDPOINT=server.address, HF_HOME=str(tmp_path / "hf"), HF_TOKEN="hf_stand_in", HF_HUB_DISABLE_XET="1"
        )
        python(MAIN, *tiny_flags(exp_name="a``` b"), "--upload-model", "--hf-entity", "team", env=variables)
        python("-m", "cleanrl_utils.export", only_run(), "--upload-model", env=variables)
    for owner in ("team", "me"):
        repository = f"{owner}/Pendulum-v1-a-b-seed1"
        assert server.files[repository, "checkpoint.pt"] == (only_run() / "checkpoint.pt").read_bytes()
        card = server.files[repository, "README.md"].decode()
        assert json.dumps(summary_of(only_run())["eval_return"]) in card
        assert '"exp_name": "a``` b"' in card.partition("````json")[2]
