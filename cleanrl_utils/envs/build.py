"""Build one environment, or a batch of them, on the simulator that the flags ask for."""

import inspect
import sys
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
from cleanrl_utils.envs.drawing import NEEDS_OPENGL_TO_RESET
from cleanrl_utils.envs.envpool_envs import EnvPoolEnvs
from cleanrl_utils.envs.gym_envs import GymEnvs
from cleanrl_utils.envs.making import make_gym_env
from cleanrl_utils.envs.mask_reader import MaskReader, find_mask, seeks_mask
from cleanrl_utils.envs.playground_envs import PlaygroundEnv
from cleanrl_utils.envs.registry import find_spec, is_atari, is_known, is_stock
from cleanrl_utils.envs.simulator import OneOfVector
from cleanrl_utils.envs.vector import Envs, SingleEnv
from cleanrl_utils.envs.vector_envs import VectorEnvs
from cleanrl_utils.hardware.cores import thread_count
from cleanrl_utils.hardware.opengl import load_triton_first
from cleanrl_utils.spaces.actions import as_choices
from cleanrl_utils.spaces.encoded import encoding_of, visible_columns
from cleanrl_utils.spaces.images import VECTOR, likely_layouts
from cleanrl_utils.spaces.nesting import leaves, name_of
from cleanrl_utils.spaces.packed import NUMERIC, Packed


def _backend(args: ScriptArgs) -> str:
    return getattr(args, "env_backend", "gymnasium")


def load_env(args: ScriptArgs, actions: tuple[type[gym.Space], ...], flattens: bool = True) -> gym.Env:
    """The environment, with --wrappers. `actions` are the kinds of action space that the script can handle.

    A script that `flattens` the observation cannot have an entry in it that is no number.
    """
    load_triton_first()
    if args.wrappers and _backend(args) != "gymnasium":
        raise UsageError("--wrappers works only with --env-backend gymnasium.")
    env: gym.Env
    if _backend(args) == "playground":
        env = PlaygroundEnv(args)
    elif _backend(args) == "envpool" and not (args.render_mode and is_known(args.env_id)):  # Gymnasium draws its own
        env = EnvPoolEnvs(args, 1).single(args)
    elif is_atari(args.env_id) and args.env_kwargs.get("obs_type") != "ram":
        raise UsageError(f"{args.env_id} is an Atari game. Train it with ppo_atari.py or ppo_qrnn.py.")
    else:
        env = make_gym_env(args)
    with inspection.closed_if_refused(env, args.env_id):
        if not isinstance(choices := as_choices(env.action_space), actions):
            inspection.check_actions(env.action_space)
            script = "ppo.py" if isinstance(choices, NUMERIC) else "ppo_structured.py"
            script = "ppo_continuous_action.py" if isinstance(choices, gym.spaces.Box) else script
            raise UsageError(f"its action space is {env.action_space}. Use {script}.")
        if flattens:
            inspection.check_flattens(env.observation_space)
    return env


def make_batch(make_env: Callable[[Any], gym.Env], args: ScriptArgs) -> Envs:
    """`args.num_envs` of the script's environments."""
    with ExitStack() as on_error:
        first = make_env(args)
        on_error.callback(first.close)
        hidden = first.unwrapped.metadata.get("critic_only_keys", ())  # by the task's own word
        args.critic_only_keys = tuple(dict.fromkeys([*args.critic_only_keys, *hidden]))
        _inspect(first, args)
        if _backend(args) != "gymnasium" or isinstance(first.unwrapped, OneOfVector):
            if isinstance(single := unadapted(first), PlaygroundEnv):
                say(single.envs.where_it_runs())
            return widened(first, args, on_error.close)
        if args.num_envs > 256:
            _check_environments_fit(make_env, args)
        on_error.pop_all()
    return GymEnvs(first, lambda: make_env(args), process_count(first, args), args)


def process_count(env: gym.Env, args: ScriptArgs) -> int:
    """A user's environment may share state between its copies, so it gets workers only when they are asked for."""
    beside_it = vars(inspect.getmodule(type(env.unwrapped)) or sys).values()
    uses_jax = any(inspect.ismodule(name) and name.__name__.split(".")[0] == "jax" for name in beside_it)
    uses_opengl = env.render_mode or args.env_id in NEEDS_OPENGL_TO_RESET
    if sys.platform != "linux" or uses_opengl or uses_jax:  # neither a context nor a thread survives a fork
        return 1
    return min(args.num_envs, thread_count(args)) if args.num_threads or is_stock(find_spec(args.env_id)) else 1


def _inspect(env: gym.Env, args: ScriptArgs) -> None:
    if not args.resume:
        inspection.refuse_learning_wrappers(env)
        if isinstance(env.unwrapped, OneOfVector):
            inspection.refuse_learning_wrappers(env.unwrapped.simulator.env)
    for line in env.unwrapped.metadata.get("start_lines", ()) if isinstance(env.unwrapped, OneOfVector) else ():
        say(line)
    space = env.observation_space
    if isinstance(space, Packed):  # what counts as an image goes by the space, so show the outcome
        say(f"The observation is read as {space}")
    elif isinstance(space, gym.spaces.Box):
        visible_columns(space, args.critic_only_keys)
        encoding = encoding_of(space)
        images = [name_of(path) for path, part in leaves(encoding.source) if VECTOR not in likely_layouts(part)]
        if encoding.as_image:
            say(f"The observation is read as image{list(encoding.source.shape or ())} as {encoding.layout}")
        elif images and not args.read_as:
            label = f"The entry {images[0]}" if images[0] else "The observation"
            warn(f"{label} looks like an image, and this script flattens it. ppo_structured.py gives it convolutions.")
    if _backend(args) == "gymnasium":
        with own_random_streams(args.seed):
            _, info = inspection.first_reset(unadapted(env), args.env_id)
        if any(find_mask(unadapted(env), info)) and not getattr(space, "mask_size", 0):
            warn(
                "This task has an action mask, and this run does not apply it. By default ppo.py, ppo_qrnn.py and "
                "ppo_structured.py do, to discrete actions."
            )
    if time_limit(env) is None:
        warn(f"{args.env_id} declares no time limit. If its episodes can go on for ever, give --max-episode-steps.")


def widened(first: gym.Env, args: ScriptArgs, close_first: Callable[[], None] = lambda: None) -> Envs:
    """A simulator that steps all environments at once. `first` is a small batch of it."""
    single: Any = unadapted(first)
    if not isinstance(single, SingleEnv | OneOfVector):
        fix = "Give a vector wrapper to --wrappers" if _backend(args) == "gymnasium" else "Use --env-backend gymnasium"
        raise UsageError(f"a wrapper added in make_env would not reach a batched simulator's training. {fix}.")
    if isinstance(single, SingleEnv):
        close_first()
        envs = type(single.envs)(args, args.num_envs)  # type: ignore[arg-type, call-arg]
        envs.observation_space, envs.frames = first.observation_space, encoding_of(first.observation_space).frames
        return envs
    if not isinstance(first, Adapter):
        masks = MaskReader(single, args, seeks_mask(args, single))
        first = Adapter(single, encoding_of(single.observation_space), masks)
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
