"""One contract for every simulator adapter, the dm_control suite, and our own environments."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import (
    MAIN,
    continuous,
    need_opengl,
    only_run,
    python,
    refusal,
    scalars,
    summary_of,
    tiny_args,
    tiny_flags,
    tiny_run,
)

from cleanrl_utils.envs.build import make_batch
from cleanrl_utils.envs.envpool_envs import envpool_id
from cleanrl_utils.sweep.suites import SUITES

DM_CONTROL = [*SUITES["dm_control"], "dm_control/lqr-lqr_2_1-v0", "dm_control/lqr-lqr_6_2-v0"]
ADAPTERS = {
    "gymnasium": {"env_id": "InvertedPendulum-v5"},
    "gymnasium workers": {"env_id": "InvertedPendulum-v5", "num_threads": 2},
    "gymnasium dm_control": {"env_id": "dm_control/cartpole-balance-v0"},
    "envpool": {"env_id": "InvertedPendulum-v5", "env_backend": "envpool"},
    "envpool dm_control": {"env_id": "dm_control/cartpole-balance-v0", "env_backend": "envpool", "num_threads": 2},
    "playground vmap": {"env_id": "CartpoleBalance", "env_backend": "playground"},
    "playground parallel": {"env_id": "CartpoleBalance", "env_backend": "playground", "batch_mode": "parallel"},
}


def need_backend(flags):
    if backend := flags.get("env_backend"):
        pytest.importorskip(
            {"playground": "mujoco_playground"}.get(backend, backend), reason=f"needs the {backend} extra"
        )


@pytest.fixture(params=ADAPTERS)
def adapter(request):
    need_backend(ADAPTERS[request.param])
    return ADAPTERS[request.param]


def trace(flags, steps, seeds=(1, 2, 3), pushes=(0.02, 0.01, -0.03), cuts=(), **changes):
    """The first observations, each field of the steps stacked over time, and the episodes."""
    with make_batch(continuous.make_env, tiny_args(**flags | changes | {"num_envs": len(seeds)})) as envs:
        first = envs.reset(seeds)
        envs.cut_first_episodes(cuts)
        taken = [envs.step(np.array(pushes, np.float32)[:, None]) for _ in range(steps)]
        return first, type(taken[0])(*map(np.stack, zip(*taken))), envs.take_episodes()


def test_a_time_limit_keeps_the_last_observation_and_starts_afresh_in_the_same_step(adapter):
    first, cut, episodes = trace(adapter, 9, max_episode_steps=3)
    _, whole, _ = trace(adapter, 3)
    assert cut.truncated.T.tolist() == [[False, False, True] * 3] * 3 and not cut.terminated.any()
    np.testing.assert_array_equal(cut.final_obs[2], whole.obs[2])
    starts = np.concatenate([first, cut.obs[2], cut.obs[5], cut.final_obs[2]])
    assert len(np.unique(starts, axis=0)) == 12
    assert (cut.reward > 0).all() and [episode.length for episode in episodes] == [3] * 9  # a reset step would pay 0
    assert [episode.total_reward for episode in episodes[3:6]] == pytest.approx(cut.reward[3:6].sum(0))


def test_a_cut_is_a_truncation_that_shifts_later_episodes_and_is_not_logged(adapter):
    first, cut, episodes = trace(adapter, 7, cuts=(0, 1, 2), max_episode_steps=3)
    _, whole, _ = trace(adapter, 3, max_episode_steps=3)
    assert [np.flatnonzero(column).tolist() for column in cut.truncated.T] == [[2, 5], [0, 3, 6], [1, 4]]
    np.testing.assert_allclose(cut.final_obs[[0, 1], [1, 2]], whole.obs[[0, 1], [1, 2]], atol=1e-6)
    np.testing.assert_allclose(cut.obs[:3, 0], whole.obs[:, 0], atol=1e-6)
    assert len(np.unique(np.concatenate([first, cut.obs[cut.truncated], cut.final_obs[cut.truncated]]), axis=0)) == 17
    assert [episode.length for episode in episodes] == [3] * 5 and not cut.terminated.any()
    sums = [cut.reward[start : start + 3, start % 3].sum() for start in range(5)]
    assert [episode.total_reward for episode in episodes] == pytest.approx(sums)


def test_a_first_episode_that_ends_by_itself_is_neither_cut_nor_counted():
    _, steps, episodes = trace(ADAPTERS["gymnasium"], 9, pushes=(3, 3, 3))
    _, cut, kept = trace(ADAPTERS["gymnasium"], 9, pushes=(3, 3, 3), cuts=(episodes[0].length, 7, 8))
    assert episodes[0].step % 3 == 1 and kept == episodes[3:] and not cut.truncated.any()
    np.testing.assert_array_equal(cut.obs, steps.obs)


@pytest.mark.parametrize(("stagger", "ends"), [(True, [8, 10, 12, 14, 16]), (False, [8] * 4 + [16] * 4)])
def test_staggering_spreads_the_ends_of_episodes_evenly(stagger, ends):
    folder = tiny_run(num_envs=4, max_episode_steps=8, total_timesteps=64, stagger_episodes=stagger)
    assert [(-(-step // 4), length) for step, length in scalars(folder, "charts/episodic_length")] == [
        (end, 8) for end in ends
    ]


def test_each_environment_follows_its_own_seed_alone(adapter):
    _, steps, _ = trace(adapter, 7, max_episode_steps=3)
    _, swapped, _ = trace(adapter, 7, (3, 9, 1), (-0.03, 0.5, 0.02), max_episode_steps=3)
    np.testing.assert_allclose(steps.obs[:, [0, 2]], swapped.obs[:, [2, 0]], atol=1e-6)


def test_evaluation_steps_the_same_simulation(adapter):
    first, steps, _ = trace(adapter, 3, max_episode_steps=3)
    env = continuous.make_env(tiny_args(max_episode_steps=3, **adapter))
    np.testing.assert_allclose(env.reset(seed=1)[0], first[0], atol=1e-6)
    *_, (obs, reward, terminated, truncated, _) = (env.step(np.array([0.02], np.float32)) for _ in range(3))
    np.testing.assert_allclose([*obs, reward], [*steps.final_obs[2, 0], steps.reward[2, 0]], atol=1e-5)
    assert truncated and not terminated


def test_training_runs_on_each_adapter(adapter):
    assert summary_of(tiny_run(num_envs=3, max_episode_steps=5, **adapter))["train_return"] > 0


@pytest.mark.parametrize("name", ["gymnasium", "gymnasium workers", "envpool"])
def test_a_termination_resets_only_its_own_environment(name):
    need_backend(ADAPTERS[name])
    _, steps, _ = trace(ADAPTERS[name], 8, pushes=(0, 3, 0))
    assert steps.terminated.any(0).tolist() == [False, True, False] and not steps.truncated.any()
    assert (abs(steps.final_obs[steps.terminated][:, 1]) > 0.2).all()
    assert (abs(steps.obs[steps.terminated]) <= 0.01).all()
    np.testing.assert_array_equal(steps.obs[:, 0], trace(ADAPTERS[name], 8, pushes=(0, 0, 0))[1].obs[:, 0])


@pytest.mark.parametrize("mode", ["vmap", "parallel"])
def test_playground_resets_alone_and_joins_dict_observations(mode, monkeypatch, capsys):
    need_backend({"env_backend": "playground"})
    import jax
    import jax.numpy as jnp
    import mujoco
    from mujoco_playground import State

    from cleanrl_utils.envs import playground_envs

    class Walk:
        action_size, dt, mj_model = 1, 0.1, mujoco.MjModel.from_xml_string("<mujoco/>")

        def reset(self, key):
            return State(
                None, {"b": jax.random.uniform(key, (1, 1)), "a": jnp.zeros(1)}, 0.0, 0.0, {"reward/alive": 2.0}, {}
            )

        def step(self, state, action):
            position = state.obs["a"] + action
            position = jnp.where(position < -0.6, jnp.nan, position)
            reward = 1 + 0 * position[0]
            return state.replace(obs=state.obs | {"a": position}, reward=reward, done=(position[0] > 1.5) * 1.0)

    monkeypatch.setattr(playground_envs, "_load_task", lambda *_: playground_envs.Task(Walk(), 100, 1))
    first, steps, _ = trace(ADAPTERS[f"playground {mode}"], 4, pushes=(0.25, 1, 0))
    assert steps.obs[..., 0].T.tolist() == [[0.25, 0.5, 0.75, 1], [1, 0, 1, 0], [0, 0, 0, 0]]
    assert steps.final_obs[steps.terminated][:, 0].tolist() == [2, 2]
    with make_batch(
        continuous.make_env, args := tiny_args(critic_only_keys=("b",), **ADAPTERS[f"playground {mode}"])
    ) as envs:
        assert continuous.Agent(envs.observation_space, envs.action_space, args).actor[0].columns.tolist() == [0]
    assert len({first[1, 1], steps.obs[1, 1, 1], steps.obs[3, 1, 1]}) == 3 and (steps.obs[:, 0, 1] == first[0, 1]).all()

    _, steps, episodes = trace(ADAPTERS[f"playground {mode}"], 4, pushes=(-0.25, 0, 0))
    assert steps.obs[:, 0, 0].tolist() == [-0.25, -0.5, 0, -0.25] and steps.final_obs[2, 0, 0] == -0.5
    assert steps.terminated[:, 0].tolist() == [False, False, True, False]
    assert [(episode.total_reward, episode.length) for episode in episodes] == [(2, 3)]
    monkeypatch.setattr(playground_envs.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(playground_envs.torch.version, "cuda", "13.0")
    args = tiny_args(**ADAPTERS[f"playground {mode}"])
    with make_batch(continuous.make_env, args) as envs:
        envs.keep_info("reward", "reward/alive")
        envs.reset([1, 2])
        envs.step(np.zeros((2, 1)))
        assert envs.info["reward.alive"].tolist() == envs.info["reward/alive"].tolist() == [2, 2]
    output = capsys.readouterr()
    assert '"jax[cuda13]"' in output.out
    assert output.err.count("diverged") == 1 and "physics runs on the CPU" in output.out


def test_envpool_has_the_dm_control_suite_with_the_same_layout():
    envpool = pytest.importorskip("envpool", reason="needs the envpool extra")
    assert {envpool_id(env_id) for env_id in DM_CONTROL} <= set(envpool.list_all_envs())
    ours, pool = (
        continuous.make_env(tiny_args(env_id="dm_control/walker-walk-v0", env_backend=backend)).reset(seed=1)[0]
        for backend in ("gymnasium", "envpool")
    )
    assert np.flatnonzero(ours == 1.3).tolist() == np.flatnonzero(pool == 1.3).tolist() != []  # the torso's height
    assert "--env-backend gymnasium" in refusal(tiny_run, env_id="Counter-v0", env_backend="envpool")


ONE_OF_EACH_DOMAIN = {env_id.partition("-")[0]: env_id for env_id in DM_CONTROL if "escape" not in env_id}


@pytest.mark.parametrize("env_id", ONE_OF_EACH_DOMAIN.values())
def test_dm_control_tasks_load_and_step(env_id):
    with make_batch(continuous.make_env, tiny_args(env_id=env_id, num_envs=1)) as envs:
        obs = envs.reset([1])
        assert envs.step(np.zeros((1, *envs.action_space.shape))).obs.shape == obs.shape


def test_the_task_that_needs_opengl_to_reset_finds_it():
    need_opengl()
    python(MAIN, *tiny_flags(env_id="dm_control/quadruped-escape-v0", num_envs=1, total_timesteps=16, eval_episodes=0))
    assert len(set(DM_CONTROL)) == 50 and summary_of(only_run())["status"] == "finished"


def test_without_dm_control_the_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    assert "pip install --no-deps dm-control" in refusal(tiny_run, env_id="dm_control/cartpole-balance-v0")


def test_triton_is_imported_before_any_simulator():
    Path("triton.py").write_text("import sys; print({'mujoco', 'dm_control', 'OpenGL'} & set(sys.modules))")
    program = "from cleanrl_utils.envs.registry import find_spec; find_spec('dm_control/cartpole-balance-v0')"
    assert python("-c", program).stdout == "set()\n"


def test_the_dm_control_suite_loads_silently_without_labmaze():
    program = """
import sys
sys.modules["labmaze"] = None
import gymnasium
from cleanrl_utils.envs.registry import find_spec
print(gymnasium.make(find_spec("dm_control/cartpole-balance-v0")).action_space.shape)
"""
    assert python("-c", program).stdout == "(1,)\n"


def test_a_model_drawn_at_random_is_the_same_in_all_of_a_run():
    flags = {"env_id": "dm_control/lqr-lqr_2_1-v0"}
    steps = trace(flags, 5, seeds=(1, 1), pushes=(1, 1))[1]
    np.testing.assert_array_equal(steps.obs[:, 0], steps.obs[:, 1])


OURS = [f"CartPoleContinuous-v{n}" for n in range(3)] + ["AcrobotContinuous-v1", "CartPoleNoVel-v1"]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("env_id", [*OURS, "PendulumNoVel-v1", "CueRecall-v0", "PixelCueRecall-v0"])
def test_our_environments_pass_the_checker_and_render(env_id, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = gym.make(gym.spec(env_id), render_mode="rgb_array")
    check_env(env.unwrapped, skip_render_check=True)
    env.reset(seed=0)
    assert env.render().ndim == 3 and env.render().std() > 0


@pytest.mark.parametrize(
    ("ours", "stock", "strengths", "visible"),
    [
        ("CartPoleContinuous-v1", "CartPole-v1", [[-7.0], [1.0]], slice(None)),
        ("AcrobotContinuous-v1", "Acrobot-v1", [[-1.0], [0.0], [2.0]], slice(None)),
        ("CartPoleNoVel-v1", "CartPole-v1", [0, 1], [0, 2]),
    ],
)
def test_our_variants_repeat_the_stock_trajectory(ours, stock, strengths, visible):
    variant, original = gym.make(gym.spec(ours)), gym.make(gym.spec(stock))
    np.testing.assert_array_equal(variant.reset(seed=3)[0], original.reset(seed=3)[0][visible])
    for choice in np.random.default_rng(0).integers(len(strengths), size=100):
        (obs, *outcome, _), (expected, *stock_outcome, _) = variant.step(strengths[choice]), original.step(choice)
        assert obs.tolist() == expected[visible].tolist() and outcome == stock_outcome
        if outcome[1]:
            break
    assert [gym.spec(env_id).max_episode_steps for env_id in OURS] == [200, 500, 10_000, 500, 500]
