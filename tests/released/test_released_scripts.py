"""Each stored run of 97e4669 holds its script. A user's copy of that still works, and today's has the same loss."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ALL_SCRIPTS, DATA, checkpoint_of, summary_of

from cleanrl_utils import evaluate
from cleanrl_utils.base.files import import_file
from cleanrl_utils.script import load_checkpoint, load_part, stored_args, stored_spaces

RUNS = DATA / "97e4669/runs"
VARIANTS = {"barron_alpha_c": (1.0, 2.0), "advantage_scaled_clip": True, "constraint": ("clip", "kl", "opt")}
VARIANTS |= {"clip_vloss": True, "kl_target": 0.3, "bound_coef": 0.1, "rpo_alpha": 0.2, "actor_gradient": "sac"}


def released(run):
    """The checkpoint, the released script and today's."""
    shutil.unpack_archive(RUNS / f"{run}.zip", "old")
    checkpoint = load_checkpoint("old")
    name = checkpoint["script"]
    return checkpoint, import_file(Path(shutil.copy(f"old/{name}.py", f"{name}.py"))), ALL_SCRIPTS[name]


@pytest.mark.parametrize("run", [*ALL_SCRIPTS, "ppo-parts"])
def test_a_copy_resumes_its_run_and_trains_a_new_one_that_it_evaluates(run):
    checkpoint, copy, _ = released(run)
    assert copy.train(copy.Args(resume="old", total_timesteps=128))["global_step"] == 128
    assert checkpoint_of(Path("old"))["agent"].keys() == checkpoint["agent"].keys()
    folder = copy.train(copy.Args(config="old/config.json", init_from=None, total_timesteps=32))["run_dir"]
    again = evaluate.evaluate(evaluate.Args(run_dir=folder, script=copy.__file__, episodes=1))
    assert again.mean == pytest.approx(summary_of(Path(folder))["eval_return"], rel=1e-4)


def batches(name, old, new, old_agent, agent, space, args):
    """One batch, as the released script and today's hold it."""
    noise, values, advantages, returns = torch.randn(4, 12)
    advantages = (advantages - advantages.mean()) / advantages.std()  # the released loss did this itself
    if name == "ppo_structured":
        obs = {key: 2 * torch.rand(12, *field.shape) for key, field in space.fields.items()}
        obs |= {key: agent.encoders[key].first + torch.zeros(12, dtype=int) for key in ["obs"] if key in obs}
        obs["action_mask"] = torch.arange(space.mask_size).expand(12, -1) != 1
        actions, log_probs, _ = agent.act(obs)
        columns = obs, actions, log_probs.detach() + 0.3 * noise, values, advantages, returns
        return old.Batch(*columns), new.Batch(*columns)
    obs = torch.randint(256, (12, *space.shape)).byte() if name == "ppo_atari" else torch.randn(12, *space.shape)
    if name == "ppo_replay":
        return [new.estimate_advantages(agent, obs, args)] * 2
    memory = torch.randn(1, 3, sum(getattr(agent, "state_sizes", []))), obs.unflatten(0, (4, 3)), torch.rand(4, 3) < 0.3
    if name == "ppo_qrnn":
        outputs = agent(*memory[1:], memory[0][0])[0].flatten(0, 1)
    else:
        outputs = agent(obs)[0] if name == "ppo_atari" else agent.get_outputs(obs)
    outputs = outputs.detach() + 0.2 * torch.randn_like(outputs)
    actions = agent.distribution.sample(outputs)
    rest = [agent.distribution.log_prob(actions, outputs), values, advantages, returns]
    if name == "ppo":
        return old.Batch(obs, actions, *rest), new.Batch(obs, None, actions, *rest)
    if name == "ppo_atari":
        return old.Batch(obs, actions[:, 0], outputs, *rest), new.Batch(obs, actions, outputs, *rest)
    if name == "ppo_continuous_action":
        return old.Batch(obs, actions, *outputs.chunk(2, -1), *rest), new.Batch(obs, actions, outputs, *rest)
    actions, *rest = (column.unflatten(0, (4, 3)) for column in (actions, outputs, *rest))
    old_batch = old.Batch(*memory, actions if agent.is_box else actions[..., 0], *rest)
    return old_batch, new.Batch(*memory, None, torch.ones(4, 3, dtype=bool), actions, *rest)


@pytest.mark.parametrize("with_variants", [False, True])
@pytest.mark.parametrize("run", [*ALL_SCRIPTS, "ppo-parts", "ppo_qrnn-discrete"])
def test_losses_and_gradients_are_the_released_scripts(run, with_variants):
    checkpoint, old, new = released(run)
    changes = {"bfloat16": False} | (VARIANTS if with_variants else {})
    checkpoint["config"] |= {name: value for name, value in changes.items() if name in checkpoint["config"]}
    spaces, (old_args, args) = stored_spaces(checkpoint), (stored_args(each.Args, checkpoint) for each in (old, new))
    old_agent = load_part(old.Agent(*spaces, old_args), checkpoint, "agent")
    agent = load_part(new.Agent(*spaces, args), checkpoint, "agent")
    old_batch, batch = batches(checkpoint["script"], old, new, old_agent, agent, spaces[0], args)
    results = []
    for script, *inputs, flags in [(old, old_agent, old_batch, old_args), (new, agent, batch, args)]:
        torch.manual_seed(1)
        loss, metrics = script.ppo_loss(*inputs, torch.tensor(0.2), flags)
        loss.backward()
        results.append([loss, metrics])
    torch.testing.assert_close(*results)
    # The released gradients are stored as if they were weights, so that they come back under today's names.
    gradients = {name: each.grad for name, each in old_agent.named_parameters() if each.grad is not None}
    checkpoint["agent"] |= gradients
    expected = load_part(new.Agent(*spaces, args), checkpoint, "agent").state_dict()
    ours = {name: each.grad for name, each in agent.named_parameters() if each.grad is not None}
    assert len(ours) == len(gradients)
    torch.testing.assert_close(ours, {name: expected[name] for name in ours}, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("run", ["ppo-parts", "ppo_continuous_action", "ppo_replay"])
def test_a_stored_critic_goes_on_in_the_unit_that_it_learned_in(run):
    checkpoint, old, new = released(run)
    gamma, never, ends = checkpoint["config"]["gamma"], np.zeros((2, 1), bool), np.full((2, 1), run == "ppo-parts")
    rewards = np.array([[0.0], [1.0]] if ends.any() else [[-3.0], [-9.0]])
    scaler = load_part(new.RewardScaler(gamma, np.mean), checkpoint, "reward_scaler")
    ours = scaler.learn(rewards, ends, ends, never)
    if run == "ppo_replay":
        theirs = load_part(old.ReturnScaler(1, gamma, True, True), checkpoint, "reward_scaler")
        theirs.update(old.Rollout(None, None, rewards, None, never, never, never))
        expected = theirs(rewards)
    else:
        expected = load_part(old.RewardScaler(1, gamma, True), checkpoint, "reward_scaler")(rewards, ends)
    np.testing.assert_allclose(ours, expected, rtol=0.15)  # the released scaler has learned from these two as well
