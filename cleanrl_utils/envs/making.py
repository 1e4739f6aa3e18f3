"""Make one Gymnasium environment as the flags describe it: with its arguments, its time limit and its wrappers."""

import dataclasses
import functools
import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from cleanrl_utils.base.errors import RunError, UsageError, first_line, raised_by_users_code
from cleanrl_utils.base.layers import declared_limit, limit_wrappers
from cleanrl_utils.config.run_args import ScriptArgs, laid_over
from cleanrl_utils.envs import drawing, own_code
from cleanrl_utils.envs.registry import UNREGISTERED, find_spec, is_dm_suite, is_gym_mujoco, is_stock
from cleanrl_utils.envs.simulator import OneOfVector
from cleanrl_utils.hardware.cores import thread_count
from cleanrl_utils.hardware.opengl import report_mujoco_warnings


def make_gym_env(args: ScriptArgs) -> gym.Env:
    """One environment, with --wrappers. A VectorEnv comes as a small batch that can make more."""
    drawing.prepare_to_draw(args)
    spec = find_spec(args.env_id)
    if spec.id != UNREGISTERED and not _uses_vector_entry_point(spec, args):
        return _finished(_make_registered(spec, args), args)
    make = functools.partial(_make_unregistered, spec, args)
    try:
        env = make(1)
    except (RunError, UsageError):
        if args.num_envs == 1 or not _takes_num_envs(spec):
            raise
        env = make(args.num_envs)  # some simulators have a smallest batch
    return OneOfVector(env, make, args) if isinstance(env, gym.vector.VectorEnv) else env


def _finished(env: Any, args: ScriptArgs) -> Any:
    """With --wrappers, and with a time limit that ends episodes, even if the environment only declared it."""
    if isinstance(env, gym.vector.VectorEnv):
        return own_code.wrapped(env, args.wrappers)
    if limit := args.max_episode_steps or declared_limit(env):
        if not limit_wrappers(env):
            env = gym.wrappers.TimeLimit(env, limit)
        for wrapper in limit_wrappers(env) if args.max_episode_steps else limit_wrappers(env)[:1]:
            wrapper._max_episode_steps = limit
    env = own_code.wrapped(env, args.wrappers)
    if not limit_wrappers(env) and (limit := declared_limit(env)):
        return gym.wrappers.TimeLimit(env, limit)
    return env


def _uses_vector_entry_point(spec: EnvSpec, args: ScriptArgs) -> bool:
    wanted = args.vector_env
    if wanted and spec.vector_entry_point is None:
        raise UsageError(f"--vector-env: {args.env_id} is registered with no vector_entry_point. Leave the flag out.")
    if spec.entry_point is None or spec.vector_entry_point is None:
        return spec.entry_point is None
    if wanted is None:
        wanted = not is_stock(spec) and not args.wrappers
    return wanted and not args.render_mode  # videos are drawn by the single one


def _creator(entry_point: Any) -> Any:
    with raised_by_users_code(f"importing {entry_point}"):
        return entry_point if callable(entry_point) else load_env_creator(entry_point)


def _takes_num_envs(spec: EnvSpec) -> bool:
    return spec.id != UNREGISTERED or own_code.takes(_creator(spec.entry_point), "num_envs")


def _make_unregistered(spec: EnvSpec, args: ScriptArgs, num_envs: int) -> Any:
    """Call a class, a function or a vector_entry_point with those of our arguments that it takes."""
    is_entry_point = spec.id != UNREGISTERED
    factory = _creator(spec.vector_entry_point if is_entry_point else spec.entry_point)
    limit, kwargs = args.max_episode_steps or spec.max_episode_steps, spec.kwargs | args.env_kwargs
    if "num_envs" in args.env_kwargs:
        raise UsageError("--env-kwargs may not set num_envs. Use --num-envs.")
    if _takes_num_envs(spec):
        kwargs["num_envs"] = num_envs
        if own_code.takes(factory, "num_threads"):
            kwargs.setdefault("num_threads", thread_count(args))
    if limit and own_code.takes(factory, "max_episode_steps"):
        kwargs["max_episode_steps"] = limit
    if (mode := drawing.render_mode(args)) and own_code.can_draw(factory):
        kwargs["render_mode"] = mode
    env: Any = own_code.build(factory, args.env_id, kwargs)
    if isinstance(env, gym.vector.VectorEnv):
        if env.num_envs != num_envs:
            env.close()
            raise UsageError(
                f"{args.env_id} was asked for {num_envs} environments, and made {env.num_envs}. "
                f"Give --num-envs {env.num_envs}."
            )
        if is_entry_point:
            env.unwrapped.spec = dataclasses.replace(spec, max_episode_steps=kwargs.get("max_episode_steps"))
    return _finished(env, args)


def _dm_step(task: Any, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    """Shimmy's step, without its copies and its checks for other kinds of task."""
    kind, reward, discount, obs = task.step(action)
    is_last, info = kind.last(), {"timestep.discount": discount, "timestep.step_type": kind}
    obs = {name: np.asarray(value) for name, value in obs.items()}
    return obs, np.asarray(reward or 0.0).item(), is_last and discount <= 0, is_last and discount > 0, info


def _make_registered(spec: EnvSpec, args: ScriptArgs) -> gym.Env:
    kwargs = laid_over(drawing.drawing_arguments(spec, args), args.env_kwargs)
    if is_gym_mujoco(spec) or spec.namespace == "dm_control":
        report_mujoco_warnings()
    if is_dm_suite(spec):
        # Some tasks draw their model when they are built. One seed gives all of a run's environments the same one.
        task = {"random": args.seed} | ({"time_limit": float("inf")} if args.max_episode_steps else {})
        kwargs["task_kwargs"] = task | kwargs.get("task_kwargs", {})
    env = _gym_make(spec, args, kwargs)
    if is_dm_suite(spec) and (steps := env.unwrapped._env._step_limit) < math.inf:  # type: ignore[attr-defined]
        env.unwrapped.max_episode_steps = math.ceil(steps)  # type: ignore[attr-defined]  # Shimmy does not declare it
    if is_dm_suite(spec):
        env.unwrapped.step = functools.partial(_dm_step, env.unwrapped._env)  # type: ignore[attr-defined, method-assign]
    drawing.draw_quickly(env, spec, kwargs)
    return env


def _gym_make(spec: EnvSpec, args: ScriptArgs, kwargs: dict[str, Any]) -> gym.Env:
    """What goes wrong in a stock environment is down to the flags. What goes wrong in a user's shows its traceback."""
    fix = "Check --env-kwargs." if args.env_kwargs else "A video needs the render mode rgb_array." * bool(kwargs)
    if is_stock(spec):  # these two wrappers would only cost time
        spec = dataclasses.replace(spec, order_enforce=False, disable_env_checker=True)
    else:
        own_code.check_arguments(_creator(spec.entry_point), args.env_id, fix, **spec.kwargs | kwargs)
    with raised_by_users_code(f"creating {args.env_id}"):
        try:
            return gym.make(spec, max_episode_steps=args.max_episode_steps, **kwargs)
        except Exception as error:
            if is_stock(spec) or isinstance(error, gym.error.Error):
                raise UsageError(f"{args.env_id} cannot be created ({first_line(error)}). {fix}") from None
            raise
