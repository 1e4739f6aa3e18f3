"""The loss variants against worked values, through each script's own `ppo_loss`."""

import json
from types import SimpleNamespace

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import ROOT, checkpoint_of, continuous, ppo_atari, ppo_qrnn, same_weights, scalars, tiny_args, tiny_run

from cleanrl import variants

VECTORS = json.loads((ROOT / "tests/data/variant_vectors.json").read_text())


def cases(section):
    return pytest.mark.parametrize("case", VECTORS[section], ids=lambda case: case["name"])


def tensor(value):
    return torch.tensor(value, dtype=torch.float64)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, tensor(expected), rtol=1e-9, atol=1e-9)


@cases("barron")
def test_barron(case):
    x, shape = tensor(case["in"]["x"]), (float(case["in"]["alpha"]), case["in"]["c"])
    assert_close(variants.barron_loss(x, *shape), case["out"]["rho"])
    assert_close(variants.barron_slope(x, *shape), case["out"]["rho_prime"])


class Fixed:
    """An agent whose raw outputs and values are given."""

    def __init__(self, y, values, head):
        self.y, self.values, self.distribution, self.is_box = y, values, head, False

    def __call__(self, obs, *recurrent):
        return (self.y, self.values, None)[: 3 if recurrent else 2]

    def get_outputs(self, obs):
        return self.y

    def get_value(self, obs):
        return self.values


def loss_of(script, data, args, clip):
    y, values, old = tensor(data["y"]).requires_grad_(), tensor(data["V"]).requires_grad_(), tensor(data["y_old"])
    gaussian = data["head"] == "gaussian"
    head = script.Gaussian(Box(-1, 1, (2,)), args) if gaussian else script.Categorical(Discrete(3))
    actions = tensor(data["action"]) if gaussian else torch.tensor(data["action"])[:, None]
    inputs = ([None], None, None, None, torch.tensor(True)) if script is ppo_qrnn else (None,)
    columns = [tensor(data[name]) for name in ("V_old", "A", "R")]
    batch = script.Batch(*inputs, actions, old, head.log_prob(actions, old), *columns)
    loss, _ = script.ppo_loss(Fixed(y, values, head), batch, tensor(clip), args)
    return loss, *torch.autograd.grad(loss, [y, values])


@cases("loss")
@pytest.mark.parametrize("recurrent", [False, True])
def test_loss(case, recurrent):
    given, data = case["in"], VECTORS["batches"][case["in"]["batch"]]
    script = ppo_qrnn if recurrent else continuous if data["head"] == "gaussian" else ppo_atari
    flags = {name: given[name] for name in ("advantage_scaled_clip", "kl_target", "kl_scale", "opt_clip")}
    flags |= {"constraint": tuple(given["constraint"]), "barron_alpha_c": (given["alpha"], given["c"])}
    flags |= {"clip_vloss": given["clip_value"], "ent_coef": given["c_ent"], "norm_adv": False}
    flags |= {} if script is ppo_atari else {"bound_coef": 0}
    # The worked values clip the policy and the value by different ranges, and we have one flag for both.
    policy_loss, grad_y, _ = loss_of(script, data, tiny_args(script, vf_coef=0, **flags), given["eps"])
    without, with_value = (
        loss_of(script, data, tiny_args(script, vf_coef=weight, **flags), given["eps_v"])
        for weight in (0, given["c_vf"])
    )
    assert_close(policy_loss + with_value[0] - without[0], case["out"]["L"])
    assert_close(grad_y, case["out"]["grad_y"])
    assert_close(with_value[2], case["out"]["grad_V"])


@cases("opt_mask")
def test_opt_mask(case):
    y = tensor(case["in"]["y"]).requires_grad_()
    output = variants.KeepNear.apply(y, tensor(case["in"]["y_old"]), case["in"]["opt_clip"])
    output.backward(tensor(case["in"]["grad_y_unmasked"]))
    assert torch.equal(output, y)
    assert_close(y.grad, case["out"]["grad_y"])


@cases("entropy_reward")
def test_entropy_reward(case):
    given = case["in"]
    bonus = variants.EntropyReward(variants.LossFlags(entropy_reward_scale=given["eta"]))
    bonus.load_state_dict({"sum_of_squares": tensor(given["S"]), "count": torch.tensor(given["n"])})
    rollout = SimpleNamespace(outputs=tensor(given["y_old"]), rewards=tensor(given["rew"]))
    is_gaussian = given["head"] == "gaussian"
    head = continuous.Gaussian(Box(-1, 1, (2,)), tiny_args()) if is_gaussian else ppo_atari.Categorical(Discrete(3))
    bonus.add_to(rollout, head)
    assert_close(rollout.rewards, case["out"]["rew_prime"])
    assert (bonus.sum_of_squares.item(), bonus.count.item()) == (pytest.approx(case["out"]["S"]), case["out"]["n"])


@pytest.mark.parametrize("script", [continuous, ppo_atari, ppo_qrnn])
def test_variants_are_off_by_default_and_train_when_on(script):
    terms = variants.Terms(*torch.randn(3, 4))
    kept = terms.replaced(None, None, None, None, SimpleNamespace(advantages=None), None, script.Args())
    assert all(one is other for one, other in zip(kept, terms)) and not script.Args().entropy_reward_scale
    flags = {"barron_alpha_c": (float("-inf"), 2), "advantage_scaled_clip": True, "constraint": ("opt", "kl", "clip")}
    folder = tiny_run(script, entropy_reward_scale=0.1, total_timesteps=32, eval_episodes=0, **flags)
    assert checkpoint_of(folder)["entropy_reward"]["count"] == 32  # once a rollout, not once an epoch


def test_the_entropy_reward_changes_learning_but_not_the_logged_returns():
    plain, bonus = (tiny_run(env_id="Counter-v0", max_episode_steps=4, entropy_reward_scale=scale) for scale in (0, 1))
    assert not same_weights(plain, bonus)
    assert {value for _, value in scalars(bonus, "charts/episodic_return")} == {4}
