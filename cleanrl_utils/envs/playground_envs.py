"""Step MuJoCo Playground's JAX environments.

Playground's own wrappers reset every episode to one cached state and drop its last observation, so the time limit and
the resets are done here.
"""

import functools
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from cleanrl_utils.base.errors import UsageError, did_you_mean, first_line, import_extra, warn
from cleanrl_utils.base.files import cache_folder
from cleanrl_utils.envs.vector import Envs, SingleEnv, Step
from cleanrl_utils.hardware.cores import thread_count
from cleanrl_utils.hardware.opengl import ensure_opengl, render_quickly
from cleanrl_utils.spaces.encoded import Encoded


class Task:
    """A Playground environment as pure functions of a (state, key) pair, for one environment and for a batch."""

    def __init__(self, env: Any, episode_length: int, action_repeat: int) -> None:
        import jax
        import jax.numpy as jnp

        self.env, self.episode_length, self.action_repeat = env, episode_length, action_repeat

        def settled(state: Any) -> Any:  # JAX compiles again whenever a weakly typed number becomes an array
            return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)

        def observe(state: Any) -> Any:  # a dict's entries are joined in the order of their keys
            return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(state.obs)])

        def reset(key: Any) -> tuple[Any, Any]:
            key, own = jax.random.split(key)
            state = settled(env.reset(own))
            return (state, key), observe(state)

        def step(pair: Any, action: Any) -> tuple[Any, Any, Any, Any]:
            (state, key), reward, done = pair, 0.0, False
            for _ in range(action_repeat):
                state = env.step(state, action)
                reward, done = reward + state.reward, done | (state.done > 0)
            return (settled(state), key), observe(state), reward, done

        def reset_if(pair: Any, ended: Any) -> tuple[Any, Any]:
            return jax.lax.cond(ended, lambda: reset(pair[1]), lambda: (pair, observe(pair[0])))

        self.new_key, self.device = jax.random.PRNGKey, jax.default_backend()
        self.obs_shapes = jax.eval_shape(reset, self.new_key(0))[0][0].obs
        self.reset, self.step = jax.jit(reset), jax.jit(step)
        self.reset_all, self.step_all, self.reset_some = (jax.jit(jax.vmap(f)) for f in (reset, step, reset_if))


@functools.cache
def _load_task(env_id: str, overrides: str, assets: str | None) -> Task:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU
    with redirect_stdout(sys.stderr):
        registry = import_extra("mujoco_playground", "playground").registry
    import jax
    from etils import epath
    from mujoco_playground._src import mjx_env

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
    if env_id not in registry.ALL_ENVS:
        hint = did_you_mean(env_id, registry.ALL_ENVS) or " Its ids look like CartpoleBalance."
        raise UsageError(f"Playground does not have {env_id}.{hint}")
    if assets is not None:
        if not Path(assets).expanduser().is_dir():
            raise UsageError(f"--playground-assets {assets} is not a folder. Give a copy of MuJoCo Menagerie.")
        mjx_env.MENAGERIE_PATH = epath.Path(Path(assets).expanduser().absolute())
    try:
        env = registry.load(env_id, config_overrides={"impl": "jax"} | json.loads(overrides))
    except Exception as error:
        raise UsageError(
            f"Playground cannot create {env_id} ({first_line(error)}). Check --env-kwargs. If robot assets are "
            "missing and cannot be downloaded, give a copy of MuJoCo Menagerie with --playground-assets."
        ) from None
    return Task(env, env._config.episode_length, env._config.get("action_repeat", 1))


def _space_of(shapes: Any) -> gym.Space:
    if isinstance(shapes, Mapping):
        return gym.spaces.Dict({key: _space_of(shapes[key]) for key in sorted(shapes)})
    return gym.spaces.Box(-np.inf, np.inf, shapes.shape, np.float32)


def _one_by_one(mapper: Callable[..., Any], function: Callable[..., Any], *columns: Any) -> list[Any]:
    """As `jax.vmap`, for a function that returns a pair and arrays. The pairs stay apart, in a list."""

    def finished(*row: Any) -> tuple[Any, ...]:
        pair, *results = function(*row)
        return pair, *map(np.asarray, results)

    return [list(column) for column in zip(*mapper(finished, *columns))]


class PlaygroundEnvs(Envs):
    """One jitted batch, which is the way to use an accelerator; or else each alone, on threads that need no GIL."""

    def __init__(self, args: Any, num_envs: int) -> None:
        self.task = task = _load_task(args.env_id, json.dumps(args.env_kwargs, sort_keys=True), args.playground_assets)
        self.max_episode_steps: int = args.max_episode_steps or task.episode_length // task.action_repeat
        observations = _space_of(task.obs_shapes)
        if not isinstance(observations, gym.spaces.Box) or len(observations.shape) != 1:
            observations = Encoded(observations)
        super().__init__(num_envs, observations, gym.spaces.Box(-1, 1, (task.env.action_size,), np.float32))
        self.device, self._has_diverged = task.device, False
        self.shown: Any = None  # the pairs after the last step, and not after the resets that may have followed it
        self._workers = ThreadPoolExecutor(min(num_envs, thread_count(args)))
        self._is_one_batch = args.batch_mode == "vmap" and num_envs > 1
        self._reset_all: Callable[..., Any] = task.reset_all
        self._step_all: Callable[..., Any] = task.step_all
        if not self._is_one_batch:
            self._reset_all = functools.partial(_one_by_one, map, task.reset)
            self._step_all = functools.partial(_one_by_one, self._workers.map, task.step)

    def _reset(self, seeds: Sequence[int]) -> np.ndarray:
        self._pairs, obs = self._reset_all(np.stack([self.task.new_key(seed) for seed in seeds]))
        self.shown, self._obs = self._pairs, np.array(obs)
        return self._obs.copy()

    def _restart(self, chosen: np.ndarray) -> np.ndarray:
        if self._is_one_batch:
            self._pairs, obs = self.task.reset_some(self._pairs, chosen)
            self._obs[chosen] = np.asarray(obs)[chosen]
        else:
            self._pairs = list(self._pairs)
            for index in np.flatnonzero(chosen):
                self._pairs[index], self._obs[index] = self.task.reset(self._pairs[index][1])
        return self._obs[chosen]

    def _step(self, actions: np.ndarray) -> Step:
        self._pairs, *results = self._step_all(self._pairs, actions.astype(np.float32))
        self.shown = self._pairs
        final_obs, reward, terminated = map(np.array, results)
        if self.info_keys:
            self._keep_metrics()
        if (diverged := ~(np.isfinite(final_obs).all(axis=1) & np.isfinite(reward))).any():
            final_obs[diverged], reward[diverged], terminated[diverged] = self._obs[diverged], 0.0, True
            if not self._has_diverged:
                warn("A simulation has diverged to NaN. Such a step earns 0 and ends its episode, which is counted.")
            self._has_diverged = True
        truncated = self.ages + 1 >= self.max_episode_steps
        self._obs = final_obs.copy()
        if (ended := terminated | truncated).any():
            self._restart(ended)
        return Step(self._obs.copy(), reward.astype(np.float64), terminated, truncated, final_obs)

    def _keep_metrics(self) -> None:
        """They stand for `info`. Those named `reward/alive`, `reward/speed` and so on are the terms of `reward`."""
        if self._is_one_batch:
            metrics = dict(self._pairs[0].metrics)
        else:
            metrics = {name: [state.metrics[name] for state, _ in self._pairs] for name in self._pairs[0][0].metrics}
        self._keep_columns({name.replace("/", "."): rows for name, rows in metrics.items()} | metrics)

    def where_it_runs(self) -> str:
        text = f"Playground's physics runs on the {self.device.upper()}."
        if self.device == "cpu" and torch.cuda.is_available() and torch.version.cuda:
            # The build for another major version would replace libraries that torch has installed.
            text += f' For the GPU, run: pip install "jax[cuda{torch.version.cuda.partition(".")[0]}]"'
        return text

    def close(self) -> None:
        self._workers.shutdown()


class PlaygroundEnv(SingleEnv):
    """One environment, with the `model`, `data` and `dt` that videos and 3D views read."""

    envs: PlaygroundEnvs

    def __init__(self, args: Any) -> None:
        if args.render_mode or args.capture_video:
            ensure_opengl()  # before Playground imports MuJoCo
        envs = PlaygroundEnvs(args, 1)
        super().__init__(envs, args.log_info, self._draw_frame if args.render_mode else None)
        import mujoco

        self.model, self.dt = envs.task.env.mj_model, envs.task.env.dt * envs.task.action_repeat
        self._data = mujoco.MjData(self.model)
        if args.render_mode:
            width, height = args.video_size, args.video_size * 3 // 4
            render_quickly(self.model, width, height)
            self._renderer = mujoco.Renderer(self.model, height, width)

    @property
    def data(self) -> Any:
        if self.envs.shown:
            pose = self.envs.shown[0][0].data
            self._data.qpos, self._data.mocap_pos, self._data.mocap_quat = pose.qpos, pose.mocap_pos, pose.mocap_quat
        return self._data

    def _draw_frame(self) -> np.ndarray:
        import mujoco

        mujoco.mj_forward(self.model, data := self.data)
        self._renderer.update_scene(data, camera=0 if self.model.ncam else -1)
        return self._renderer.render()

    def close(self) -> None:
        if self.render_mode:
            self._renderer.close()
        super().close()
