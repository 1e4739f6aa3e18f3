"""From an id to a Gymnasium spec, with an error that says what to do when there is none."""

import importlib.util
import re
import sys
import warnings
from contextlib import redirect_stdout, suppress

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from cleanrl_utils.base.errors import UsageError, did_you_mean
from cleanrl_utils.envs import own_code, tasks
from cleanrl_utils.hardware.opengl import load_triton_first

REMOVED_FROM_MUJOCO = {"Pusher-v4"}  # with all -v2 and -v3 ids
UNREGISTERED = "Unregistered-v0"
PETTINGZOO_ID = re.compile(r"(atari|butterfly|classic|mpe2?|sisl)/.+|[a-z0-9_.]+_v\d+")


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
        if _is_pettingzoos(name):
            raise UsageError(f"--env-id {env_id} is in the form of a PettingZoo id. {own_code.FOR_SEVERAL_AGENTS}")
        hint = did_you_mean(name, gym.registry) or " Ids look like Hopper-v5 or dm_control/walker-walk-v0."
        raise UsageError(f"--env-id {env_id} is not a known environment.{hint} For your own, write file.py:Name.")
    spec = gym.registry[name]
    newest = gym.registry.get(f"{spec.name}-v5")
    if newest and is_gym_mujoco(newest) and (name in REMOVED_FROM_MUJOCO or spec.version in (2, 3)):
        raise UsageError(f"{name} cannot load on current MuJoCo. Use --env-id {newest.id}.")
    return spec


def is_known(env_id: str) -> bool:
    """Whether Gymnasium can make it."""
    with suppress(UsageError):
        return bool(find_spec(env_id))
    return False


def _is_pettingzoos(name: str) -> bool:
    """By its form, since PettingZoo may not be installed, or else by what a user's module has registered there."""
    registries = [getattr(sys.modules.get("pettingzoo"), f"{kind}_registry", ()) for kind in ("aec", "parallel")]
    return bool(PETTINGZOO_ID.fullmatch(name)) or any(name in registry for registry in registries)


def _register_dm_control() -> None:
    if not importlib.util.find_spec("dm_control"):
        raise UsageError(
            "dm_control is not installed. From Python 3.13 on it comes apart, because its labmaze dependency has no "
            "wheels there. Run: pip install --no-deps dm-control"
        )
    # GLFW warns that there is no display, and Shimmy prints that the locomotion tasks lack labmaze.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
        import shimmy  # noqa: F401


def is_gym_mujoco(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("gymnasium.envs.mujoco")


def is_dm_suite(spec: EnvSpec) -> bool:
    return spec.namespace == "dm_control" and "domain_name" in getattr(spec.entry_point, "keywords", {})


def is_atari(env_id: str) -> bool:
    return not env_id.startswith("dm_control/") and str(find_spec(env_id).entry_point).startswith("ale_py")


def is_stock(spec: EnvSpec) -> bool:
    return is_dm_suite(spec) or str(spec.entry_point).startswith(("gymnasium.envs", "cleanrl_utils.envs", "ale_py"))
