"""From an id to a Gymnasium environment, with an error that says what to do when there is none."""

import dataclasses
import functools
import importlib.util
import inspect
import math
import warnings
from contextlib import redirect_stdout
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from cleanrl_utils.base.errors import UsageError, did_you_mean, first_line, raised_by_users_code, warn
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs import own_code, tasks
from cleanrl_utils.envs.inspection import layers
from cleanrl_utils.envs.vector_envs import OneOfVector
from cleanrl_utils.hardware.opengl import ensure_opengl, load_triton_first, offer_opengl, render_quickly

NEEDS_OPENGL_TO_RESET = {"dm_control/quadruped-escape-v0"}  # it uploads a new terrain to the renderer
REMOVED_FROM_MUJOCO = {"Pusher-v4"}  # with all -v2 and -v3 ids
UNREGISTERED = "Unregistered-v0"
USES_JAX = ("gymnasium.envs.phys2d", "gymnasium.envs.tabular")  # whose threads do not survive a fork


def find_spec(env_id: str) -> EnvSpec:
    """A class or function gets a spec that is not registered."""
    load_triton_first()
    if factory := own_code.find_factory(env_id):
        return EnvSpec(UNREGISTERED, entry_point=factory)  # type: ignore[arg-type]
    name = env_id.rpartition(":")[2]
    if name.startswith("dm_control/"):
        _register_dm_control()
    elif name == "CartPole-v2":
        tasks.register_cartpole_v2()
    elif name not in gym.registry:
        import ale_py  # noqa: F401
    if name not in gym.registry:
        hint = did_you_mean(name, gym.registry) or " Ids look like Hopper-v5 or dm_control/walker-walk-v0."
        raise UsageError(f"--env-id {env_id} is not a known environment.{hint} For your own, write file.py:Name.")
    spec = gym.registry[name]
    newest = gym.registry.get(f"{spec.name}-v5")
    if newest and _is_gym_mujoco(newest) and (name in REMOVED_FROM_MUJOCO or spec.version in (2, 3)):
        raise UsageError(f"{name} cannot load on current MuJoCo. Use --env-id {newest.id}.")
    return spec


def _register_dm_control() -> None:
    if not importlib.util.find_spec("dm_control"):
        raise UsageError(
            "dm_control is not installed. From Python 3.13 on it comes apart, because its labmaze dependency has no "
            "wheels there. Run: pip install --no-deps dm-control"
        )
    # GLFW warns that there is no display, and Shimmy prints that the locomotion tasks lack labmaze.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
        import shimmy  # noqa: F401


def _is_gym_mujoco(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("gymnasium.envs.mujoco")


def _is_dm_suite(spec: EnvSpec) -> bool:
    return spec.namespace == "dm_control" and "domain_name" in getattr(spec.entry_point, "keywords", {})


def is_atari(env_id: str) -> bool:
    return not env_id.startswith("dm_control/") and str(find_spec(env_id).entry_point).startswith("ale_py")


def _is_stock(spec: EnvSpec) -> bool:
    return _is_dm_suite(spec) or str(spec.entry_point).startswith(("gymnasium.envs", "cleanrl_utils.envs", "ale_py"))


def is_safe_to_fork(env_id: str) -> bool:
    """Whether the environment is known to keep all its state to itself."""
    spec = find_spec(env_id)
    return _is_stock(spec) and spec.id not in NEEDS_OPENGL_TO_RESET and not str(spec.entry_point).startswith(USES_JAX)


@functools.cache
def _report_mujoco_warning(message: str) -> None:
    """Once each, and not into a MUJOCO_LOG.TXT in the working folder. Our cap on MuJoCo covers settotalmass."""
    if "settotalmass" not in message:
        warn(f"MuJoCo: {message}")


def make_gym_env(args: ScriptArgs) -> gym.Env:
    """One environment, with --wrappers. A VectorEnv comes as a batch of one that can make more."""
    is_dm_control, will_draw = args.env_id.startswith("dm_control/"), args.render_mode or args.capture_video
    if is_dm_control and (will_draw or args.env_id in NEEDS_OPENGL_TO_RESET):
        ensure_opengl()  # before the import, which reads MUJOCO_GL
    spec = find_spec(args.env_id)
    if will_draw and not _is_stock(spec):
        offer_opengl()
    if spec.id == UNREGISTERED or _uses_vector_entry_point(spec, args):
        env = _make_unregistered(spec, args, 1)
        if isinstance(env, gym.vector.VectorEnv):
            return OneOfVector(env, functools.partial(_make_unregistered, spec, args), args.max_episode_steps)
        return env
    return own_code.wrapped(_make_registered(spec, args), args.wrappers)


def _uses_vector_entry_point(spec: EnvSpec, args: ScriptArgs) -> bool:
    wanted = args.vector_env
    if wanted and spec.vector_entry_point is None:
        raise UsageError(f"--vector-env: {args.env_id} is registered with no vector_entry_point. Leave the flag out.")
    if spec.entry_point is None or spec.vector_entry_point is None:
        return spec.entry_point is None
    if wanted is None:
        wanted = not _is_stock(spec) and not args.wrappers
    return wanted and not args.render_mode  # videos are drawn by the single one


def _creator(entry_point: Any) -> Any:
    with raised_by_users_code(f"importing {entry_point}"):
        return entry_point if callable(entry_point) else load_env_creator(entry_point)


def _make_unregistered(spec: EnvSpec, args: ScriptArgs, num_envs: int) -> Any:
    """Call a class, a function or a vector_entry_point with those of our arguments that it takes."""
    is_entry_point = spec.id != UNREGISTERED
    factory = _creator(spec.vector_entry_point if is_entry_point else spec.entry_point)
    limit, kwargs = args.max_episode_steps or spec.max_episode_steps, spec.kwargs | args.env_kwargs
    if "num_envs" in args.env_kwargs:
        raise UsageError("--env-kwargs may not set num_envs. Use --num-envs.")
    if is_entry_point or own_code.takes(factory, "num_envs"):
        kwargs["num_envs"] = num_envs
    if limit and own_code.takes(factory, "max_episode_steps"):
        kwargs["max_episode_steps"] = limit
    if mode := args.render_mode:
        parameters = inspect.signature(factory).parameters.values()
        if any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in parameters):
            kwargs["render_mode"] = mode
    env: Any = own_code.build(factory, args.env_id, kwargs)
    if isinstance(env, gym.vector.VectorEnv):
        if env.num_envs != num_envs:
            raise UsageError(f"{args.env_id} was asked for {num_envs} environments, and made {env.num_envs}.")
        if is_entry_point:
            env.unwrapped.spec = dataclasses.replace(spec, max_episode_steps=kwargs.get("max_episode_steps"))
    elif limit:
        for layer in layers(env):
            if isinstance(layer, gym.wrappers.TimeLimit):
                layer._max_episode_steps = limit
        env = gym.wrappers.TimeLimit(env, limit)
    return own_code.wrapped(env, args.wrappers)


def _make_registered(spec: EnvSpec, args: ScriptArgs) -> gym.Env:
    kwargs, mode, is_dm_control = dict(args.env_kwargs), args.render_mode, spec.namespace == "dm_control"
    if _is_gym_mujoco(spec) or is_dm_control:
        import mujoco

        mujoco.set_mju_user_warning(_report_mujoco_warning)
    if _is_dm_suite(spec):
        # Some tasks draw their model when they are built. One seed gives all of a run's environments the same one.
        task = {"random": args.seed} | ({"time_limit": float("inf")} if args.max_episode_steps else {})
        kwargs["task_kwargs"] = task | kwargs.get("task_kwargs", {})
    size = {"width": args.video_size, "height": args.video_size * 3 // 4}
    if mode:
        kwargs["render_mode"] = mode
        if is_dm_control:
            kwargs["render_kwargs"] = size | {"camera_id": 0} | kwargs.get("render_kwargs", {})
        elif _is_gym_mujoco(spec):
            kwargs = size | kwargs
    env = _gym_make(spec, args, kwargs)
    if _is_dm_suite(spec) and (steps := env.unwrapped._env._step_limit) < math.inf:  # type: ignore[attr-defined]
        env.unwrapped.max_episode_steps = math.ceil(steps)  # type: ignore[attr-defined]  # Shimmy does not declare it
    if mode and _is_stock(spec) and (simulation := mujoco_simulation(env)):
        ensure_opengl()
        render_quickly(simulation[0], **size)
    return env


def _gym_make(spec: EnvSpec, args: ScriptArgs, kwargs: dict[str, Any]) -> gym.Env:
    """What goes wrong in a stock environment is down to the flags. What goes wrong in a user's shows its traceback."""
    fix = "Check --env-kwargs." if args.env_kwargs else "A video needs the render mode rgb_array." * bool(kwargs)
    if not _is_stock(spec):
        own_code.check_arguments(_creator(spec.entry_point), args.env_id, fix, **spec.kwargs | kwargs)
    with raised_by_users_code(f"creating {args.env_id}"):
        try:
            return gym.make(spec, max_episode_steps=args.max_episode_steps, **kwargs)
        except Exception as error:
            if _is_stock(spec) or isinstance(error, gym.error.Error):
                raise UsageError(f"{args.env_id} cannot be created ({first_line(error)}). {fix}") from None
            raise


def mujoco_simulation(env: gym.Env) -> tuple[Any, Any] | None:
    """The MjModel and MjData behind an environment, if it has them."""
    inner: Any = env.unwrapped
    if hasattr(inner, "physics") and hasattr(inner.physics, "model"):
        return inner.physics.model.ptr, inner.physics.data.ptr
    if type(getattr(inner, "model", None)).__name__ == "MjModel":
        return inner.model, inner.data
    return None
