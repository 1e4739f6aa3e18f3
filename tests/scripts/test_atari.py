"""Atari preprocessing, the convolutions and their pictures."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import checkpoint_of, events_of, ppo_atari, ppo_qrnn, same_weights, scalars, tiny_args, tiny_run
from PIL import Image

from cleanrl_utils import render
from cleanrl_utils.envs.atari import stickiness
from cleanrl_utils.policy import pictures
from cleanrl_utils.policy.evaluation import evaluate_policy

FRAMES = Box(0, 255, (4, 84, 84), np.uint8)


def breakout(**changes):
    return tiny_args(ppo_atari, **{"env_id": "BreakoutNoFrameskip-v4", "num_envs": 1} | changes)


@pytest.mark.parametrize(("env_id", "sticky"), [("ALE/Breakout-v5", 0.25), ("BreakoutNoFrameskip-v4", 0)])
def test_both_kinds_of_id_take_four_frames_a_step(env_id, sticky):
    with ppo_atari.make_games(breakout(env_id=env_id), 1) as envs:
        envs.reset([1])
        frames = [(envs.step(np.array([0])), envs.info["frame_number"][0])[1] for _ in range(5)]
    assert np.diff(frames).tolist() == [4] * 4 and stickiness(breakout(env_id=env_id)) == sticky


class Firing:
    """Serves the ball and never moves."""

    act = ppo_atari.Agent.act
    distribution = ppo_atari.Categorical(Discrete(4))

    def __call__(self, obs):
        return torch.tensor([[-1e9, 0, -1e9, -1e9]]), torch.zeros(1)


def test_a_lost_life_ends_the_learners_episode_and_the_last_ends_the_game():
    args = breakout(num_steps=400)
    with ppo_atari.make_games(args, 1) as envs:
        rollout = ppo_atari.collect_rollout(Firing(), envs, torch.from_numpy(envs.reset([1])), args)
        game = envs.take_episodes()[0]
    ends = rollout.terminated[:, 0].nonzero()[:, 0] + 1
    assert ends[4] == game.length and rollout.obs.dtype == torch.uint8  # five lives, then one game is logged


def test_the_learner_sees_clipped_rewards_and_the_log_sees_the_score():
    args = tiny_args(ppo_atari, env_id="SpaceInvadersNoFrameskip-v4", num_envs=1, num_steps=400, max_episode_steps=200)
    with ppo_atari.make_games(args, 1) as envs:
        rollout = ppo_atari.collect_rollout(Firing(), envs, torch.from_numpy(envs.reset([1])), args)
        first, second = envs.take_episodes()
    hits = rollout.rewards.view(2, 200).sum(1)
    assert rollout.rewards.max() == 1 and first.total_reward >= 5 * hits[0] > 0
    assert 5 * hits[1] <= second.total_reward <= 30 * hits[1] and (first.length, second.length) == (200, 200)
    assert rollout.truncated.nonzero()[:, 0].tolist() == [199, 399]
    assert torch.equal(rollout.final_obs[0, :3], rollout.obs[199, 0, 1:])  # the stack, moved on by one frame


def test_the_second_return_starts_at_zero_and_stickiness_is_recorded():
    folder = tiny_run(ppo_atari, num_envs=1, num_steps=70, total_timesteps=140, max_episode_steps=70, eval_episodes=0)
    assert scalars(folder, "charts/episodic_return") == [(70, -1), (140, -1)]
    assert checkpoint_of(folder)["config"]["repeat_action_probability"] == 0.25


def test_training_evaluation_and_video_see_the_same_game():
    args = breakout(env_id="ALE/Breakout-v5")
    plain = ppo_atari.make_env(args)
    camera = ppo_atari.make_env(breakout(env_id="ALE/Breakout-v5", render_mode="rgb_array"))
    with ppo_atari.make_games(args, 2) as envs:
        seen = [envs.reset([7, 5])[1], plain.reset(seed=5)[0], camera.reset(seed=5)[0]]
        for action in np.random.default_rng(0).integers(4, size=100):
            assert np.array_equal(seen[0], seen[1]) and np.array_equal(seen[0], seen[2])
            served = 1 if envs.life_lost[1] else action
            seen = [envs.step(np.array([0, served])).obs[1], plain.step(action)[0], camera.step(action)[0]]
    screen = np.asarray(Image.fromarray(camera.render()).convert("L").resize((84, 84), Image.Resampling.BOX))
    paddle = [np.flatnonzero(image[76, 5:-5] > 30).mean() for image in (screen, seen[0][-1])]
    assert camera.render().shape == (210, 160, 3) and paddle[0] == pytest.approx(paddle[1], abs=2)


def test_evaluation_is_cut_at_the_games_frame_limit():
    env = ppo_atari.make_env(breakout(env_kwargs={"max_num_frames_per_episode": 1200}))
    result = evaluate_policy(lambda obs, deterministic: torch.zeros(1), env, 1, seed=1)
    assert result.cap == 300 and len(result.returns) == 1


def test_evaluation_ends_for_a_policy_that_never_fires():
    env = ppo_atari.make_env(breakout())
    result = evaluate_policy(lambda obs, deterministic: torch.zeros(1), env, 2, seed=1, max_steps=1000)
    assert result.capped == 0 and env.max_episode_steps == 27_000  # each of its five balls is served


def test_a_game_without_fire_keeps_the_policys_action_after_a_lost_life():
    args = breakout(env_id="MsPacmanNoFrameskip-v4")
    with ppo_atari.make_games(args, 1) as envs, ppo_atari.make_env(args) as single:
        envs.reset([1]), single.reset(seed=1)
        while not single.envs.info["lives"][0] < 2:
            assert np.array_equal(envs.step(np.array([3])).obs[0], single.step(3)[0])


@pytest.mark.parametrize(("kind", "count"), [("normal", 1_684_128), ("large", 2_788_320), ("grouped", 2_861_696)])
def test_network_sizes_and_saved_channel_orders(kind, count):
    agent, other = (ppo_atari.Agent(FRAMES, Discrete(6), breakout(cnn_kind=kind)) for _ in range(2))
    assert sum(weight.numel() for weight in agent.parameters()) == count + 513 * 7
    other.load_state_dict(agent.state_dict())
    frames = torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8)
    torch.testing.assert_close(agent(frames), other(frames))
    assert sum(name.endswith("order") for name in agent.state_dict()) == (4 if kind == "grouped" else 0)


def test_frames_are_centred_on_their_running_mean_or_only_scaled():
    frames = torch.tensor([10, 30, 50, 70], dtype=torch.uint8).view(2, 2, 1, 1, 1)
    centred, plain = ppo_atari.FrameScaler((1, 1, 1), True), ppo_atari.FrameScaler((1, 1, 1), False)
    for batch in frames:
        centred.learn(batch), plain.learn(batch)
    assert centred(frames[0], False).flatten().tolist() == [-30 / 64, -10 / 64]
    assert plain(frames[0], False).flatten().tolist() == pytest.approx([10 / 255, 30 / 255])


@pytest.mark.parametrize("script", [ppo_atari, ppo_qrnn])
def test_the_first_ratio_is_one_from_pixels(script):
    flags = {"env_id": "ALE/Pong-v5", "update_epochs": 1, "num_minibatches": 1, "bfloat16": False, "eval_episodes": 0}
    folder = tiny_run(script, **flags | ({"rnn_size": 16} if script is ppo_qrnn else {}))
    assert all(abs(value) < 1e-5 for _, value in scalars(folder, "losses/old_approx_kl"))


@pytest.mark.parametrize(
    ("script", "flags", "size"),
    [
        (ppo_atari, {}, (4 * 85 - 1, 4 * 85 - 1)),
        (ppo_qrnn, {"env_id": "PixelCueRecall-v0", "rnn_size": 8}, (48, 4 * 49 - 1)),
    ],
)
def test_pictures_leave_training_alone_and_can_be_drawn_from_a_checkpoint(script, flags, size):
    flags = flags | {"max_episode_steps": 10, "total_timesteps": 64, "eval_episodes": 0}
    folder = tiny_run(script, picture_interval=32, **flags)
    assert same_weights(folder, tiny_run(script, **flags))
    assert [image.step for image in events_of(folder).Images("pictures/activations")] == [32, 64]
    render.render(render.Args(run_dir=str(folder), out="x.png"))
    assert Image.open("x-importance.png").size == tuple(3 * side for side in size)
    red, green, blue = np.asarray(Image.open(Path("x-activations.png"))).T
    assert red.any() and np.array_equal(red, green) and not blue.any()


def test_importance_is_the_gradient_of_the_outputs_over_its_root_mean_square():
    weights = torch.randn(3, 16)

    class Linear:
        def outputs(self, obs):
            outputs = (obs / 255).flatten(1) @ weights.T
            return outputs[:, :2], outputs[:, 2]

    obs = torch.randint(256, (1, 1, 4, 4), dtype=torch.uint8)
    signs = (obs.flatten().float() @ weights.T).sign() * torch.tensor([0.5, 0.5, 1])
    expected = (signs @ weights).abs()
    torch.testing.assert_close(
        pictures.importance(Linear(), obs).flatten(), expected / (expected.square().mean().sqrt() + 1e-5)
    )
