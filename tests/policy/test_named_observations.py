"""Dict observations keep their names, in `act` and in an exported file, and the actor never sees the critic's."""

import json

import numpy as np
import own_envs
import pytest
import torch
from helpers import continuous, ppo, ppo_atari, ppo_qrnn, refusal, summary_of, tiny_run

from cleanrl_utils import export
from cleanrl_utils.policy.evaluation import episode_seeds

AIM = {"env_id": "own_envs:Aim", "critic_only_keys": ("secret",)}


def episode(policy, env, seed, change=lambda obs: obs):
    policy.reset()
    obs, total, ended, steps = env.reset(seed=seed)[0], 0, False, []
    while not ended:
        steps.append((obs, action := policy.act(change(obs))))
        assert env.action_space.contains(action)
        obs, reward, terminated, truncated, _ = env.step(action)
        total, ended = total + reward, terminated or truncated
    return total, steps


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("script", [continuous, ppo, ppo_qrnn])
def test_act_repeats_the_evaluation_with_the_keys_in_any_order_and_without_the_critics(script, frames):
    folder = tiny_run(script, frame_stack=frames, env_kwargs={"discrete": script is ppo}, **AIM)
    policy, env, (seed,) = script.load_policy(folder), own_envs.Aim(script is ppo), episode_seeds(1, 1)
    for change in (dict, lambda obs: {"goal": obs["goal"].tolist(), "side": obs["side"]}):
        assert episode(policy, env, seed, change)[0] == pytest.approx(summary_of(folder)["eval_return"], abs=1e-5)
    assert "no entry goal" in refusal(policy.act, {"side": 3})
    assert "shape (2,)" in refusal(policy.act, {"side": 3, "goal": [1, 2]})

    obs = torch.randn(1, 4, 5 * frames, requires_grad=True)
    if script is ppo_qrnn:
        outputs, values, _ = policy.agent(obs, torch.zeros(1, 4, dtype=bool), policy.initial_state(4))
    else:
        outputs, values = (
            policy.agent.actor(obs),
            policy.agent.critic(obs),
        )
    felt = [torch.autograd.grad(y.sum(), obs, retain_graph=True)[0].ne(0).any(1)[0].tolist() for y in (outputs, values)]
    assert felt == [[True, True, True, False, False] * frames, [True] * 5 * frames]


def test_act_takes_what_atari_gives():
    policy = ppo_atari.load_policy(tiny_run(ppo_atari, total_timesteps=32, frame_stack=2))
    frames = np.random.default_rng(0).integers(256, size=(2, 84, 84), dtype=np.uint8)
    assert policy.act(frames) == policy(torch.from_numpy(frames)[None]).item()


def test_keys_that_cannot_be_hidden_are_refused():
    assert "Did you mean secret" in refusal(tiny_run, **AIM | {"critic_only_keys": ("secrets",)})
    assert "nothing to see" in refusal(tiny_run, **AIM | {"critic_only_keys": ("side", "goal", "secret")})
    assert "Dict observation" in refusal(tiny_run, critic_only_keys=("secret",))


@pytest.mark.parametrize("named", [True, False])
def test_the_exported_file_says_its_layout_and_lacks_the_critics_entries(named):
    runtime = pytest.importorskip("onnxruntime", reason="needs the export extra")
    folder = tiny_run(frame_stack=2, learning_rate=0.01, kl_limit=0, **AIM)
    export.export(export.Args(run_dir=str(folder), env_id="own_envs:Aim", named_inputs=named))
    session = runtime.InferenceSession("policy.onnx")
    layout = json.loads(session.get_modelmeta().custom_metadata_map["observation_layout"])
    assert [(row["name"], row["start"], row["size"]) for row in layout] == [("side", 0, 2), ("goal", 2, 1)]

    _, ((first, _), (second, action), _) = episode(continuous.load_policy(folder), own_envs.Aim(), 5)
    feed = {key: np.array([[first[key], second[key]]]) for key in ("side", "goal")}
    if not named:
        feed = {"obs": np.float32([[x for o in (first, second) for x in (o["side"] == 3, o["side"] == 4, *o["goal"])]])}
    assert {entry.name for entry in session.get_inputs()} == feed.keys() and abs(action) > 1e-3
    np.testing.assert_allclose(session.run(["action"], feed)[0][0], action, atol=1e-5)
