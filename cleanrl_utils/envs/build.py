"""Build one environment, or a batch of them, on the simulator that the flags ask for."""

import json
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from cleanrl_utils.base.errors import UsageError, warn
from cleanrl_utils.base.layers import time_limit
from cleanrl_utils.base.progress import say
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.config.checks import check_fits
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs import inspection
from cleanrl_utils.envs.adapter import Adapter, unadapted
from cleanrl_utils.envs.forking import process_count
from cleanrl_utils.envs.gym_envs import GymEnvs
from cleanrl_utils.envs.making import make_gym_env
from cleanrl_utils.envs.mask_reader import MaskReader, find_mask, seeks_mask
from cleanrl_utils.envs.registry import is_atari
from cleanrl_utils.envs.simulator import OneOfVector
from cleanrl_utils.envs.vector import Envs, SingleEnv
from cleanrl_utils.envs.vector_envs import VectorEnvs
from cleanrl_utils.hardware.opengl import load_triton_first
from cleanrl_utils.spaces.encoded import encoding_of, visible_columns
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
    is_whole = isinstance(space, gym.spaces.Box) and space.low.dtype.kind != "f"
    kind = gym.spaces.MultiDiscrete if is_whole else type(space)
    if issubclass(kind, kinds):
        return None
    scripts = {"Box": "ppo_continuous_action.py"} | dict.fromkeys(["Dict", "Tuple"], inspection.STRUCTURED)
    script = (scripts | dict.fromkeys(["Discrete", "MultiDiscrete", "MultiBinary"], "ppo.py")).get(kind.__name__)
    fix = f"Use {script}" if script else "Wrap it to take Box, Discrete or MultiDiscrete actions"
    return f"its action space is {space}. {fix}"


def _observation_problem(space: gym.Space) -> str | None:
    unusable = inspection.unusable_entries(space)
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
    return GymEnvs(first, lambda: make_env(args), args.num_envs, process_count(first, args), args)


def _inspect(env: gym.Env, args: ScriptArgs) -> None:
    if not args.resume:
        inspection.refuse_learning_wrappers(env)
        if isinstance(env.unwrapped, OneOfVector):
            inspection.refuse_learning_wrappers(env.unwrapped.simulator.env)
    space = env.observation_space
    if isinstance(space, Packed):  # what counts as an image goes by the space, so show the outcome
        say(f"The observation is read as {space}")
    elif isinstance(space, gym.spaces.Box):
        visible_columns(space, args.critic_only_keys)
        inspection.mention_a_flattened_image(encoding := encoding_of(space), args.read_as)
        if encoding.as_image:
            say(f"The observation is read as image{list(encoding.source.shape or ())} as {encoding.layout}")
    if not _backend(args):
        with own_random_streams(args.seed):
            _, info = inspection.first_reset(unadapted(env), args.env_id)
        if any(find_mask(unadapted(env), info)) and not getattr(space, "mask_size", 0):
            warn(
                "This task has an action mask, and this run does not apply it. By default ppo.py, ppo_qrnn.py and "
                f"{inspection.STRUCTURED} do, to discrete actions."
            )
    if time_limit(env) is None:
        warn(f"{args.env_id} declares no time limit. If its episodes can go on for ever, give --max-episode-steps.")


def _make_batched(first: gym.Env, args: ScriptArgs, close_first: Callable[[], None]) -> Envs:
    """A simulator that steps all environments at once. `first` is a small batch of it."""
    single = unadapted(first)
    if not isinstance(single, SingleEnv | OneOfVector):
        fix = "Use --env-backend gymnasium" if _backend(args) else "Give a vector wrapper to --wrappers"
        raise UsageError(f"a wrapper added in make_env would not reach a batched simulator's training. {fix}.")
    if isinstance(single, SingleEnv):
        close_first()
        envs = _backend(args).make_batch(args)
        envs.stack_frames(args.frame_stack or 1)
        return envs
    if not isinstance(first, Adapter):
        first = Adapter(
            single, encoding_of(single.observation_space), MaskReader(single, args, seeks_mask(args, single))
        )
    close_first()
    return VectorEnvs(single.make_more(args.num_envs), first, args)


def _check_environments_fit(make_env: Callable[[Any], gym.Env], args: ScriptArgs) -> None:
    before = psutil.Process().memory_info().rss
    sample = [make_env(args) for _ in range(8)]
    size = max(10_000, (psutil.Process().memory_info().rss - before) / len(sample))
    for env in sample:
        env.close()
    check_fits(size * args.num_envs, f"{args.num_envs:,} environments", "Lower --num-envs.")


def float32_bounds(space: gym.spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """A Box's flat bounds, rounded inwards, so that a float32 action between them is inside the space."""
    exact_low, exact_high = space.low.ravel(), space.high.ravel()
    with np.errstate(over="ignore"):
        low, high = exact_low.astype(np.float32), exact_high.astype(np.float32)
    low = np.where(low < exact_low, np.nextafter(low, high), low)
    return low, np.where(high > exact_high, np.nextafter(high, low), high)
