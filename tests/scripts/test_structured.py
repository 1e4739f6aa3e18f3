"""ppo_structured.py: its distributions and encoders against references, its masks, and all that goes on around it."""

import functools
import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from helpers import ROOT, checkpoint_of, ppo, ppo_qrnn, refusal, same_weights, scalars, summary_of, tiny_args
from structured_envs import MIXED, MIXED_COUNTS, Echo, Everything, OwnBatch, Quiz, everything_batched
from torch.distributions import Bernoulli, Categorical, Normal

from cleanrl import ppo_structured as script
from cleanrl_utils import diagnose, evaluate, export, render
from cleanrl_utils.base.errors import RunError
from cleanrl_utils.spaces.masks import MaskLayout
from cleanrl_utils.spaces.packed import Packed

EVERYTHING = {"env_id": "structured_envs:Everything", "ignore_keys": ("note",)}


def run(env=None, **changes):
    return Path(script.train(tiny_args(script, **EVERYTHING | changes), env=env)["run_dir"]).absolute()


def packed(frames=1, mask_size=0, layout=None, **entries):
    layouts = dict.fromkeys(entries, layout) if layout else {}
    return Packed({(name,): space for name, space in entries.items()}, frames, mask_size, layouts=layouts)


def test_log_probabilities_and_entropies_are_those_of_the_legal_choices():
    agent = script.Agent(packed(x=Box(-1, 1, (3,)), mask_size=13), MIXED, script.Args())
    for weights in agent.parameters():
        torch.nn.init.normal_(weights, std=0.3)
    env, rows = Everything(), 40
    legal = torch.tensor(np.stack([env.reset(seed=seed)[1]["action_mask"] for seed in range(rows)]))
    obs = {"x": torch.randn(rows, 3), "action_mask": legal}
    actions, log_probs, _ = agent.act(obs)
    entropy = agent.entropy(agent.get_outputs(agent.encode(obs), obs))
    raw = agent.actor(obs["x"])
    gaussian = Normal(raw[:, :2], agent.heads["action.arm.0"].logstd.exp())
    chosen = torch.cat([actions[f"action.{name}"] for name in ("arm.1", "keys", "pair")], 1)
    expected_log_probs, expected_entropy = gaussian.log_prob(actions["action.arm.0"]).sum(1), gaussian.entropy().sum(1)
    for row in range(rows):
        parts = zip(raw[row, 2:].split(MIXED_COUNTS), legal[row].split(MIXED_COUNTS), chosen[row])
        for logits, allowed, choice in parts:
            assert allowed[choice]
            only_legal = Categorical(logits=logits[allowed])
            expected_log_probs[row] += only_legal.log_prob(allowed[:choice].sum())
            expected_entropy[row] += only_legal.entropy()
    torch.testing.assert_close(log_probs, expected_log_probs)
    torch.testing.assert_close(entropy, expected_entropy)


def test_a_switch_is_a_bernoulli_and_an_illegal_choice_gets_no_gradient():
    head, outputs = script.Categorical(MIXED["keys"]), torch.randn(2000, 4, requires_grad=True)
    logits, reference = head(outputs, None), Bernoulli(logits=outputs[:, 1::2] - outputs[:, ::2])
    actions = head.sample(logits)
    torch.testing.assert_close(head.log_prob(actions, logits), reference.log_prob(actions.float()).sum(1))
    assert abs((actions * reference.probs - reference.probs**2).mean()) < 0.02
    head = script.Categorical(Discrete(4))
    head.entropy(head(outputs, torch.tensor([True, False, True, True]))).sum().backward()
    assert outputs.grad.abs().sum(0).bool().tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    "shape, dtype, frames, channels",
    [
        ((7, 7, 3), np.uint8, 1, 3),
        ((7, 7, 20), np.int64, 1, 20),
        ((20, 6, 7), np.float32, 1, 20),
        ((10, 10, 4), bool, 3, 12),
        ((11, 11), np.uint8, 1, 1),
        ((5, 43, 1), np.uint16, 1, 1),
        ((64, 37), np.float32, 2, 2),
        ((3, 64, 64), np.uint8, 1, 3),
        ((2, 96, 96, 3), np.uint8, 1, 6),
    ],
)
def test_an_image_of_any_layout_is_seen_to_its_last_pixel(shape, dtype, frames, channels):
    field = packed(frames, layout={(20, 6, 7): "chw", (64, 37): "hw"}.get(shape), x=Box(0, 1, shape, dtype)).fields["x"]
    assert field.dtype == (np.float32 if dtype == np.float32 else np.uint8)
    encoder = script.ImageEncoder(field, script.Args(layer_norm=False))
    assert encoder.convolutions[0].in_channels == channels
    for weights in encoder.parameters():
        torch.nn.init.constant_(weights, 0.01)
    image = torch.ones(1, *field.shape, requires_grad=True)
    encoder(image).sum().backward()
    assert image.grad.all()


def test_channels_first_and_last_give_the_same_features_and_84_pixels_the_nature_network():
    images, features = torch.randint(256, (2, 12, 9, 3), dtype=torch.uint8), []
    for batch in (images, images.permute(0, 3, 1, 2)):
        torch.manual_seed(1)
        field = packed(x=Box(0, 255, batch.shape[1:], np.uint8)).fields["x"]
        features.append(script.ImageEncoder(field, script.Args())(batch))
    torch.testing.assert_close(*features)
    assert str(script.fitted_convolutions(4, (84, 84), 32)[0]) == str(
        ppo_qrnn.make_convolutions("normal", (4, 84, 84))[0][:-1]
    )
    assert {packed(x=Box(0, 1, shape)).fields["x"].kind for shape in [(4, 17), (5, 5), (4, 2, 30), ()]} == {"vector"}


@pytest.mark.parametrize("layout", ["hwc", "chw"])
def test_each_channel_has_its_own_scale_which_no_one_image_owns(layout):
    images = torch.rand(200, 8, 8, 3) * torch.tensor([5000, 1e-3, 1]) + torch.tensor([0, 0, 1000])
    images[0, 0, 0, 1] = 1e6
    images = images if layout == "hwc" else images.movedim(3, 1)
    scaler = script.PixelScaler(packed(layout=layout, x=Box(-1e7, 1e7, images.shape[1:])).fields["x"], True)
    scaler.learn(images)
    assert scaler(images[1:]).std(scaler.axes).mean(0).tolist() == pytest.approx([4 / 12**0.5] * 3, rel=0.03)


def test_each_value_of_each_part_has_its_own_features():
    for space, size in [(MultiDiscrete([3, 2], start=[5, -1]), 6), (MultiDiscrete([900, 2], start=[5, -1]), 128)]:
        encoder = script.ChoiceEncoder(packed(x=space).fields["x"], script.Args())
        features = encoder(torch.tensor([[5, -1], [6, 0], [4 + space.nvec[0], 0]]))
        assert features.shape == (3, size) == (3, encoder.size)
        assert len(features.view(6, -1).unique(dim=0)) == (3 if encoder.table is None else 5)


def test_a_few_numbers_beside_an_image_start_as_loud_as_it():
    hand, camera = Box(-1, 1, (2,)), Box(0, 255, (16, 16, 3), np.uint8)
    obs = {"hand": torch.randn(500, 2), "camera": torch.randint(256, (500, 16, 16, 3), dtype=torch.uint8)}
    features = script.Agent(packed(hand=hand, camera=camera), Discrete(2), script.Args()).encode(obs)
    assert 0.7 < features["hand"].norm() / features["camera"].norm() < 1.4
    assert torch.equal(script.Agent(packed(hand=hand), Discrete(2), script.Args()).encode(obs)["hand"], obs["hand"])


def test_the_camera_task_is_solved_from_both_entries_and_the_camera_hides_the_hand():
    env, centres = gym.make("CameraReach-v0"), np.linspace(-1, 1, 97)[1::2]
    for seed in range(20):
        obs, ended = env.reset(seed=seed)[0], False
        picture = obs["camera"]
        rows, columns = np.nonzero(picture[..., 0] == 255)
        disc = np.array([centres[columns].mean(), centres[rows].mean()])
        while not ended:
            obs, _, ended, truncated, info = env.step(4 * (disc - obs["hand"]))
            assert not truncated and (obs["camera"] == picture).all()
        assert info["is_success"]


def test_every_form_of_a_mask_means_the_same():
    layout, flat = MaskLayout(MIXED), [1, 0, 1, 1, 1, 1, 1, 0, 1, 1, 0, 0, 1]
    nested = {"arm": (None, [1, 0, 1]), "pair": (np.int8([0, 1]), torch.tensor([1, 0, 0, 1]))}
    for mask in (flat, np.float32(flat), torch.tensor(flat).bool(), nested):
        assert layout.flat(mask).tolist() == flat
    assert MaskLayout(Tuple([Discrete(2), Discrete(1)])).flat(([0, 1], [1])).tolist() == [0, 1, 1]
    assert "only 1 or True" in refusal(layout.flat, [-math.inf] + flat[1:])
    assert "the key leg" in refusal(layout.flat, {"leg": [1]})
    assert "two for each switch" in refusal(layout.flat, {"keys": [1, 1]})
    assert "no legal action for action.pair[0]" in refusal(layout.check, layout.flat({"pair": [0, 0, 1, 1, 1, 1]}))


def test_a_rollout_keeps_bytes_and_its_advantages_bootstrap_from_the_true_last_observation():
    args = tiny_args(script, **EVERYTHING, gae_lambda=0.0, frame_stack=2)
    with script.make_batch(script.make_env, args) as envs:
        agent = script.Agent(envs.observation_space, envs.action_space, args)
        normalizer = script.EntryNormalizer(envs.observation_space, False)
        steps, step = [], envs.step
        envs.step = lambda actions: steps.append(step(actions)) or steps[-1]
        start, scaler = normalizer.observe(envs.reset([1, 2]), "cpu"), script.RewardScaler(0.99, None)
        rollout = script.collect_rollout(agent, envs, start, normalizer, scaler, args)
    images = rollout.obs["eyes.left"]
    assert (images.dtype, images.shape) == (torch.uint8, (32, 2, 12, 14, 3))
    assert torch.equal(images[0, 0], images[0, 1]) and torch.equal(images[2, 0], images[0, 1])
    assert rollout.truncated.any() and rollout.terminated.any()
    following = np.concatenate([np.where(each.truncated[:, None], each.final_obs, each.obs) for each in steps])
    next_values = agent.get_value(agent.encode(normalizer.observe(following, "cpu"))) * ~rollout.terminated.flatten()
    values = agent.get_value(agent.encode(rollout.obs))
    advantages = script.estimate_advantages(agent, rollout, rollout.values, args)
    torch.testing.assert_close(advantages, rollout.rewards.flatten() + 0.99 * next_values - values, atol=1e-4, rtol=0)
    batch = script.Batch(rollout.obs, rollout.actions, rollout.log_probs, values, advantages, values)
    assert script.ppo_loss(agent, batch, 0.2, args)[1]["losses/approx_kl"] < 1e-6


def test_it_learns_from_every_kind_of_entry_with_every_kind_of_head():
    flags = {"total_timesteps": 2048, "num_envs": 16, "num_steps": 8, "eval_episodes": 40, "learning_rate": 3e-3}
    assert summary_of(run(Quiz, ignore_keys=(), **flags))["eval_return"] > 0.97


@pytest.mark.parametrize("source", ["info", "obs", "method"])
def test_no_illegal_action_in_training_evaluation_or_act(source):
    folder = run(env_kwargs={"source": source}, frame_stack=2)
    assert 0.5 < scalars(folder, "charts/legal_actions")[0][1] < 0.9
    policy, env = script.load_policy(folder), Everything(source)
    for seed in range(10):
        obs, _ = env.reset(seed=seed)
        assert env.allows(policy.act(obs, seed % 2 == 0, None if source == "obs" else env.mask))
    assert "no legal action" in refusal(policy.act, obs, action_mask=np.zeros(13))
    assert "action_mask" in refusal(policy.act, {name: obs[name] for name in ("body", "eyes")})
    assert "no entry eyes.left" in refusal(policy.act, {"body": obs["body"]}, action_mask=env.mask)
    obs["eyes"]["left"] = obs["eyes"]["left"] / 255
    assert "eyes.left has fractions" in refusal(policy.act, obs, action_mask=env.mask)


@pytest.mark.parametrize("mode, source", [("NextStep", "info"), ("SameStep", "obs"), ("Disabled", "method")])
def test_a_vector_env_trains_to_the_same_weights(mode, source):
    flags = {"frame_stack": 2, "total_timesteps": 32}
    batched = run(functools.partial(everything_batched, mode=mode, source=source), **flags)
    assert same_weights(batched, run(env_kwargs={"source": source}, **flags))


def test_a_vector_env_of_ones_own_gets_no_illegal_action_either():
    assert summary_of(run(OwnBatch, ignore_keys=()))["status"] == "finished"
    with pytest.raises(RunError, match="illegal"):
        run(OwnBatch, ignore_keys=(), mask_actions=False)


@pytest.mark.parametrize(
    "fault, message",
    [
        ("stuck", r"no legal action for action.pair\[1\]"),
        ("forgets", "is missing"),
        ("late", "missing from the first reset"),
        ("nan", "body.0 is NaN"),
        ("range", "body.1 is 507"),
    ],
)
def test_a_fault_in_an_episode_is_named(fault, message):
    with pytest.raises(RunError, match=message):
        run(env_kwargs={"fault": fault})


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"ignore_keys": ()}, "note (a Text space). Leave it out with --ignore-keys note"),
        ({"ignore_keys": ("notes",)}, "Did you mean note?"),
        ({"critic_only_keys": ("eye",)}, "there is no entry eye"),
        ({"critic_only_keys": ("eyes", "body")}, "nothing to see"),
        ({"env_kwargs": {"fault": "short"}}, "has 12 values"),
        ({"env_id": "Taxi-v4"}, "this task's is neither"),
    ],
)
def test_a_mistake_is_refused_before_there_is_a_folder(changes, message):
    assert message in refusal(run, **changes) and not Path("runs").exists()


def test_a_space_that_cannot_work_is_refused():
    def task(**spaces):
        return type("Task", (Quiz,), spaces)

    huge = task(observation_space=Dict(word=Discrete(10**12)))
    assert "--embedding-size" in refusal(run, huge, ignore_keys=())


def test_taxi_trains_with_its_mask_and_goes_on(capsys):
    small = ["--num-threads=1", "--num-envs=2", "--eval-episodes=1", "--total-timesteps=128", "--log-info", "prob"]
    script.train(script.parse_args(script.Args, small))
    said = capsys.readouterr().out
    assert "--mask-actions" in said and "read as {obs: Discrete(500)} with a mask of 6" in said
    (folder,) = Path("runs").glob("Taxi*")
    assert script.train(script.Args(resume=str(folder), total_timesteps=256))["global_step"] == 256
    assert scalars(folder, "info/prob") == [(128, 1.0), (256, 1.0)]


def test_resuming_starting_from_and_filming():
    folder = run(capture_video=True, video_clips=1)
    assert list(Path("videos").rglob("*.mp4")) and same_weights(folder, run())
    count = checkpoint_of(folder)["obs_normalizer"]["vectors.0.count"]
    child = checkpoint_of(run(init_from=str(folder), ignore_keys=("note",)))
    assert child["obs_normalizer"]["vectors.0.count"] == 2 * count
    script.train(script.Args(resume=str(folder), total_timesteps=192))
    assert checkpoint_of(folder)["obs_normalizer"]["vectors.0.count"] == 2 * count
    assert "was trained on the observations" in refusal(run, init_from=str(folder), env_kwargs={"source": "obs"})
    request = render.Args(run_dir=str(folder), env_id=EVERYTHING["env_id"], out="x.png")
    assert "ppo_atari.py" in refusal(render.render, request)


def test_a_callback_stops_it_and_the_commands_read_its_run(capsys):
    args = tiny_args(script, env_id="CameraReach-v0", env_kwargs={"side": 16}, eval_episodes=10, save_model=True)
    summary = script.train(args, callback=lambda metrics: metrics["global_step"] == 64)
    assert (summary["global_step"], summary["stop_reason"]) == (64, "callback")
    again = evaluate.evaluate(evaluate.Args(run_dir=summary["run_dir"]))
    assert (again.mean, again.success_rate) == (summary["eval_return"], summary["eval_success_rate"])
    capsys.readouterr()
    diagnose.main(diagnose.Args(run_dir=summary["run_dir"], json=True))
    assert json.loads(capsys.readouterr().out)["findings"] == []


def test_the_exported_file_obeys_masks_and_needs_nothing_of_the_critics():
    runtime = pytest.importorskip("onnxruntime", reason="needs the export extra")
    folder = run(env_kwargs={"source": "obs"}, critic_only_keys=("eyes.map", "body.3"))
    export.export(export.Args(run_dir=str(folder), env_id=EVERYTHING["env_id"]))
    session, policy, env = runtime.InferenceSession("policy.onnx"), script.load_policy(folder), Everything("obs")
    assert [each.name for each in session.get_inputs()] == ["body.0", "body.1", "body.2", "eyes.left", "action_mask"]
    for seed in range(20):
        obs, _ = env.reset(seed=seed)
        del obs["eyes"]["map"]
        values = [np.float32(obs["body"][0]), *obs["body"][1:3], obs["eyes"]["left"], env.mask]
        feed = {each.name: np.asarray(value)[None] for each, value in zip(session.get_inputs(), values)}
        arm, tool, keys, pair = session.run([f"action.{name}" for name in ("arm.0", "arm.1", "keys", "pair")], feed)
        own = policy.act(obs)
        assert env.allows({"arm": (arm[0], tool[0]), "keys": keys[0], "pair": pair[0]})
        assert np.allclose(arm[0], own["arm"][0]) and (pair[0] == own["pair"]).all()
    feed["action_mask"][0, 3:5] = False
    with pytest.raises(Exception, match="no legal action"):
        session.run(["action.pair"], feed)
    entries = policy.observation_space.unpack(policy.observation_space.pack(env.reset()[0])[None])
    entries = {name: torch.from_numpy(value) for name, value in entries.items()}
    values = [
        policy.agent.get_value(policy.agent.encode(entries | {"eyes.map": entries["eyes.map"] * k})) for k in (0, 1)
    ]
    assert values[0] != values[1]


def test_the_baseline_at_our_settings_has_our_layers(monkeypatch):
    pytest.importorskip("sb3_contrib", reason="needs the peers extra")
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    import structured_baseline as baseline

    args = script.Args(env_id="CameraReach-v0")
    env = script.make_env(args)
    ours = script.Agent(env.observation_space, env.action_space, args)
    theirs = baseline.make_model(baseline.Args(env_id=args.env_id, method="equal"))
    shapes = [sorted(each.shape for each in net.parameters() if each.ndim > 1) for net in (ours, theirs.policy)]
    assert shapes[0] == shapes[1]
    assert (theirs.n_steps * theirs.n_envs, theirs.batch_size) == (args.batch_size, args.minibatch_size)


# The same actions in the other scripts


@pytest.mark.parametrize("other, kind", [(ppo, "binary"), (ppo_qrnn, "binary"), (ppo_qrnn, "parts")])
def test_the_other_scripts_learn_actions_of_several_parts(other, kind):
    """A policy that got only one of the two parts right would score 0.75 at best."""
    flags = {"total_timesteps": 2048, "num_envs": 32, "num_steps": 4, "eval_episodes": 40, "learning_rate": 1e-2}
    assert other.train(tiny_args(other, **flags), env=functools.partial(Echo, kind))["eval_return"] > 0.85


@pytest.mark.parametrize("other", [ppo, ppo_qrnn])
def test_the_other_scripts_act_with_switches_and_name_this_one_for_mixed_actions(other):
    env = Echo("binary")
    summary = other.train(tiny_args(other, total_timesteps=32), env=lambda: Echo("binary"))
    action = other.load_policy(summary["run_dir"]).act(env.reset(seed=1)[0])
    assert env.action_space.contains(action) and action.dtype == env.action_space.dtype
    assert "Use ppo_structured.py" in refusal(other.train, tiny_args(other), env=Quiz)
