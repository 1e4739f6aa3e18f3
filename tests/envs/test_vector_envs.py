"""A user's VectorEnv, in each autoreset mode, against what its environments are known to do."""

import numpy as np
import own_envs
import pytest
import torch
from helpers import continuous, ppo, ppo_qrnn, refusal, scalars, summary_of, tiny_args, tiny_run

from cleanrl_utils.base.errors import RunError
from cleanrl_utils.envs.build import make_batch

MODES = ["NextStep", "SameStep", "Disabled"]
SIMULATORS = [("own_envs:synced", {"mode": mode}) for mode in MODES]
SIMULATORS += [("own_envs:Clocks", {"mode": mode, "tensors": tensors}) for mode in MODES for tensors in (False, True)]
SIMULATORS += [("own_envs:Clocks", {"mode": mode, "masks": False}) for mode in MODES[:2]]
SIMULATORS += [("own_envs:wrapped", {"wrapper": name}) for name in ("DictInfoToList", "RecordEpisodeStatistics")]
SIMULATORS += [("own_envs:Clocks-v0", {}), ("own_envs:in_processes", {})]


@pytest.mark.parametrize(("env_id", "kwargs"), SIMULATORS, ids=str)
def test_only_real_steps_are_learned_from_and_time_limits_bootstrap(env_id, kwargs, monkeypatch):
    seen, loss = [], continuous.ppo_loss
    monkeypatch.setattr(continuous, "ppo_loss", lambda agent, *rest: seen.append(rest[0]) or loss(agent, *rest))
    monkeypatch.setattr(continuous.Agent, "get_value", lambda self, obs: obs[..., 0] + 0 * self.critic(obs)[..., 0])
    flags = {"norm_obs": False, "norm_reward": False, "stagger_episodes": False, "gamma": 0.5, "gae_lambda": 0}
    folder = tiny_run(env_id=env_id, env_kwargs=kwargs, log_info=("time",), **flags)

    rows = {tuple(row) for batch in seen for row in torch.cat([batch.obs, batch.returns[:, None]], 1).tolist()}
    terminating = {(0, 0, 1.5), (1, 0, 2), (2, 0, 1)}  # time, number, and 1 + 0.5 * the next time unless it terminated
    assert rows == terminating | {(time, 1, 1 + 0.5 * (time + 1)) for time in range(5)}
    for tag in ("charts/episodic_return", "charts/episodic_length"):
        assert {value for _, value in scalars(folder, tag)} == {3, 5}
    summary = summary_of(folder)
    assert (summary["eval_return"], summary["eval_success_rate"]) == (3, 1) and 0.55 < summary["success_rate"] < 0.7
    assert all(2.2 < value < 2.8 for _, value in scalars(folder, "info/time"))


def test_the_recurrent_script_leaves_reset_steps_out_of_its_loss(monkeypatch):
    seen, loss = [], ppo_qrnn.ppo_loss

    def with_nan_at_idle_steps(agent, batch, *rest):
        seen.append(batch)
        return loss(agent, batch._replace(returns=batch.returns.masked_fill(~batch.real, torch.nan)), *rest)

    monkeypatch.setattr(ppo_qrnn, "ppo_loss", with_nan_at_idle_steps)
    tiny_run(ppo_qrnn, env_id="own_envs:Clocks", env_kwargs={"masks": False}, norm_obs=False)
    obs, starts = (torch.cat([getattr(batch, name)[batch.real] for batch in seen]) for name in ("obs", "starts"))
    assert {tuple(row) for row in obs.tolist()} == {(t, n) for n, length in enumerate([3, 5]) for t in range(length)}
    assert torch.equal(starts, obs[:, 0] == 0)


@pytest.mark.parametrize("masks", [True, False])
def test_episodes_are_staggered_only_where_one_can_be_reset_alone(masks, capsys):
    tiny_run(env_id="own_envs:Clocks", env_kwargs={"masks": masks})
    said = capsys.readouterr().out
    assert ("--stagger-episodes" in said) == masks and ("cannot reset one environment alone" in said) != masks


def test_only_a_batch_that_is_known_to_obey_it_gets_a_reset_mask():
    def resets_alone(env_id, **kwargs):
        with make_batch(continuous.make_env, tiny_args(env_id=f"own_envs:{env_id}", env_kwargs=kwargs)) as envs:
            return envs.resets_alone

    assert resets_alone("synced") and resets_alone("wrapped", wrapper="ClipAction")
    assert not resets_alone("wrapped", wrapper="RecordEpisodeStatistics")
    message = refusal(
        tiny_run, env_id="own_envs:wrapped", env_kwargs={"wrapper": "RecordEpisodeStatistics"}, max_episode_steps=2
    )
    assert 'metadata["reset_mask"]' in message


def test_workers_without_shared_memory_take_no_false_first_step():
    folder = tiny_run(env_id="own_envs:in_processes", num_envs=1, total_timesteps=16, eval_episodes=3)
    assert {value for _, value in scalars(folder, "charts/episodic_length")} == {3}
    assert summary_of(folder)["eval_return"] == 3


def test_a_batch_that_goes_past_its_declared_limit_and_cannot_be_cut_fails(monkeypatch):
    monkeypatch.setattr(own_envs.Clocks, "max_episode_steps", 4)
    with pytest.raises(RunError, match="declares a limit of 4 steps"):
        tiny_run(env_id="own_envs:Clocks", env_kwargs={"masks": False})


def test_a_time_limit_can_be_added():
    with make_batch(continuous.make_env, tiny_args(env_id="own_envs:synced", max_episode_steps=2)) as envs:
        envs.reset([1, 2])
        steps = [envs.step(np.zeros((2, 1), np.float32)) for _ in range(4)]
    assert [step.truncated.all() for step in steps] == [False, True] * 2
    assert steps[3].final_obs[:, 0].tolist() == [2, 2] and not steps[3].obs[:, 0].any()


def test_what_cannot_be_known_or_done_is_said():
    assert "autoreset_mode" in refusal(tiny_run, env_id="own_envs:Clocks", env_kwargs={"mode": None})
    assert "take num_envs" in refusal(continuous.train, tiny_args(), env=lambda: own_envs.Clocks(2))
    with pytest.raises(RunError, match="reset_mask"):
        tiny_run(env_id="own_envs:Clocks", env_kwargs={"mode": "Disabled", "masks": False})


def test_gymnasiums_own_batched_cartpole_is_learned():
    flags = {"num_envs": 16, "num_steps": 32, "total_timesteps": 6144, "learning_rate": 3e-3, "eval_max_steps": 100}
    assert summary_of(tiny_run(ppo, vector_env=True, **flags))["eval_return"] > 50
