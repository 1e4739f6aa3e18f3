"""How many processes may step a batch of environments."""

import inspect
import sys

import gymnasium as gym

from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.drawing import NEEDS_OPENGL_TO_RESET
from cleanrl_utils.envs.registry import find_spec, is_stock
from cleanrl_utils.hardware.cores import thread_count


def _uses_jax(env: gym.Env) -> bool:
    beside_it = vars(inspect.getmodule(type(env.unwrapped)) or sys).values()
    return any(inspect.ismodule(name) and name.__name__.split(".")[0] == "jax" for name in beside_it)


def process_count(env: gym.Env, args: ScriptArgs) -> int:
    """A user's environment may share state between its copies, so it gets workers only when they are asked for."""
    uses_opengl = env.render_mode or args.env_id in NEEDS_OPENGL_TO_RESET
    if sys.platform != "linux" or uses_opengl or _uses_jax(env):  # neither a context nor a thread survives a fork
        return 1
    return thread_count(args) if args.num_threads or is_stock(find_spec(args.env_id)) else 1
