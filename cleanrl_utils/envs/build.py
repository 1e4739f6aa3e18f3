"""Build one environment, or a batch of them, on the simulator that the flags ask for."""

import inspect
import json
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from cleanrl_utils.base.errors import UsageError, warn
from cleanrl_utils.base.progress import say
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.config.checks import check_fits, check_memory
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.encoding import before_encoding
from cleanrl_utils.envs.gym_envs import GymEnvs
from cleanrl_utils.envs.inspection import STRUCTURED, first_reset, mention_what_is_ignored, time_limit, unusable_entries
from cleanrl_utils.envs.packing import Pack, PackedVectorEnvs
from cleanrl_utils.envs.registry import NEEDS_OPENGL_TO_RESET, is_atari, is_safe_to_fork, make_gym_env
from cleanrl_utils.envs.vector import Envs, SingleEnv
from cleanrl_utils.envs.vector_envs import OneOfVector, VectorEnvs
from cleanrl_utils.hardware.cores import thread_count
from cleanrl_utils.hardware.opengl import load_triton_first
from cleanrl_utils.spaces.encoded import visible_columns
from cleanrl_utils.spaces.packed import Packed


def _backend(args: ScriptArgs) -> Any:
    """The adapter module of a batched simulator, or None for Gymnasium."""
    name = getattr(args, "env_backend", "gymnasium")
    if name == "envpool":
        from cleanrl_utils.envs import envpool_envs

        return envpool_envs
    if name == "playground":
        from cleanrl_utils.envs import playground_envs

        return playground_envs
    return None


def load_env(args: ScriptArgs, actions: tuple[type[gym.Space], ...], flattens: bool = True) -> gym.Env:
    """The environment, with --wrappers. `actions` are the kinds of action space that the script can handle.

    A script that `flattens` the observation cannot have an entry in it that is no number.
    """
    load_triton_first()
    if backend := _backend(args):
        if args.wrappers:
            raise UsageError("--wrappers works only with --env-backend gymnasium.")
        env = backend.make_single(args)
    elif is_atari(args.env_id) and args.env_kwargs.get("obs_type") != "ram":
        raise UsageError(f"{args.env_id} is an Atari game. Train it with ppo_atari.py or ppo_qrnn.py.")
    else:
        env = make_gym_env(args)
    problem = _action_problem(env.action_space, actions)
    if problem := problem or (_observation_problem(env.observation_space) if flattens else None):
        env.close()
        raise UsageError(f"this script cannot train {args.env_id}: {problem}.")
    return env


def _action_problem(space: gym.Space, kinds: tuple[type[gym.Space], ...]) -> str | None:
    if isinstance(space, gym.spaces.Box) and not np.issubdtype(space.dtype, np.floating):
        return f"its actions are a Box of {space.dtype}. Make them floats, or a MultiDiscrete space for ppo.py"
    if isinstance(space, kinds):
        return None
    scripts = {"Box": "ppo_continuous_action.py", "Dict": STRUCTURED, "Tuple": STRUCTURED}
    script = (scripts | dict.fromkeys(["Discrete", "MultiDiscrete", "MultiBinary"], "ppo.py")).get(type(space).__name__)
    fix = f"Use {script}" if script else "Wrap it to take Box, Discrete or MultiDiscrete actions"
    return f"its action space is {space}. {fix}"


def _observation_problem(space: gym.Space) -> str | None:
    unusable = unusable_entries(space)
    if not unusable:
        return None
    if "" in unusable:
        return (
            f"its observations, a {type(space).__name__} space, are no numbers of a fixed size. Wrap it to give a Box"
        )
    names = " and ".join(f"{name} (a {type(part).__name__} space)" for name, part in unusable.items())
    kept = [key for key in getattr(space, "keys", list)() if not any(name.split(".")[0] == key for name in unusable)]
    wrapper = json.dumps({"gymnasium.wrappers.FilterObservation": {"filter_keys": kept}})
    fix = f"Leave it out with --wrappers {shlex.quote(wrapper)}" if kept else "Wrap it to leave that out"
    return f"the observation's entry {names} is no number of a fixed size. {fix}"


def make_batch(make_env: Callable[[Any], gym.Env], args: ScriptArgs) -> Envs:
    """`args.num_envs` of the script's environments."""
    with ExitStack() as on_error:
        first = make_env(args)
        on_error.callback(first.close)
        _inspect(first, args)
        if _backend(args) or isinstance(first.unwrapped, OneOfVector):
            return _make_batched(first, args, on_error.close)
        if args.num_envs > 256:
            _check_environments_fit(make_env, args)
        on_error.pop_all()
    return GymEnvs(first, lambda: make_env(args), args.num_envs, _process_count(first, args))


def _inspect(env: gym.Env, args: ScriptArgs) -> None:
    check_memory(args, env.observation_space)
    if isinstance(env.observation_space, gym.spaces.Box):
        visible_columns(env.observation_space, args.critic_only_keys)
    if isinstance(env.observation_space, Packed):  # what counts as an image goes by the shape, so show the outcome
        say(f"The observation is read as {env.observation_space}")
    if not _backend(args):
        with own_random_streams(args.seed):
            info = first_reset(before_encoding(env), args.env_id)
        mention_what_is_ignored(env, info, env.observation_space)
    if time_limit(env) is None:
        warn(f"{args.env_id} declares no time limit. If its episodes can go on for ever, give --max-episode-steps.")


def _make_batched(first: gym.Env, args: ScriptArgs, close_first: Callable[[], None]) -> Envs:
    """A simulator that steps all environments at once. `first` is a batch of one of it."""
    single = before_encoding(first)
    if not isinstance(single, SingleEnv | OneOfVector):
        fix = "Use --env-backend gymnasium" if _backend(args) else "Give a vector wrapper to --wrappers"
        raise UsageError(f"a wrapper added in make_env would not reach a batched simulator's training. {fix}.")
    close_first()
    if isinstance(single, SingleEnv):
        envs = _backend(args).make_batch(args)
    elif isinstance(first, Pack):
        envs = PackedVectorEnvs(single.make_more(args.num_envs), first, args.max_episode_steps)
    else:
        envs = VectorEnvs(single.make_more(args.num_envs), first.observation_space, args.max_episode_steps)
    envs.stack_frames(args.frame_stack or 1)
    return envs


def _check_environments_fit(make_env: Callable[[Any], gym.Env], args: ScriptArgs) -> None:
    before = psutil.Process().memory_info().rss
    sample = [make_env(args) for _ in range(8)]
    size = max(10_000, (psutil.Process().memory_info().rss - before) / len(sample))
    for env in sample:
        env.close()
    check_fits(size * args.num_envs, f"{args.num_envs:,} environments", "Lower --num-envs.")


def _process_count(env: gym.Env, args: ScriptArgs) -> int:
    """A user's environment may share state between its copies, so it gets workers only when they are asked for."""
    if sys.platform != "linux" or args.env_id in NEEDS_OPENGL_TO_RESET:  # fork is unsafe there, and with OpenGL
        return 1
    beside_it = vars(inspect.getmodule(type(env.unwrapped)) or sys).values()
    if any(inspect.ismodule(name) and name.__name__.split(".")[0] == "jax" for name in beside_it):
        return 1  # JAX's threads do not survive a fork
    return thread_count(args) if args.num_threads or is_safe_to_fork(args.env_id) else 1


def float32_bounds(space: gym.spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """A Box's flat bounds, rounded inwards, so that a float32 action between them is inside the space."""
    exact_low, exact_high = space.low.ravel(), space.high.ravel()
    with np.errstate(over="ignore"):
        low, high = exact_low.astype(np.float32), exact_high.astype(np.float32)
    low = np.where(low < exact_low, np.nextafter(low, high), low)
    return low, np.where(high > exact_high, np.nextafter(high, low), high)
