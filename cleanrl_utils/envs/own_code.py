"""Find the classes and functions that a user names: `module:Name`, `path/file.py:Name` and `dotted.Wrapper`."""

import functools
import importlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from cleanrl_utils.base.errors import RunError, UsageError, did_you_mean, first_line, raised_by_users_code
from cleanrl_utils.base.files import import_file
from cleanrl_utils.config.run_args import ScriptArgs

Factory = Callable[..., gym.Env | gym.vector.VectorEnv]
FOR_SEVERAL_AGENTS = "Train a game of several agents with ppo_multi_agent.py."

_passed: ContextVar[tuple[str, Factory] | None] = ContextVar("the factory given to train", default=None)


def id_of(factory: Factory) -> str:
    """What --env-id would call it. One that no import would give, such as a lambda, gets a name that finds nothing."""
    module, name = getattr(factory, "__module__", ""), getattr(factory, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is factory:
        return f"{module}:{name}"
    while isinstance(factory, functools.partial):
        factory = factory.func
    return f"__main__:passed_{getattr(factory, '__name__', type(factory).__name__).strip('<>')}"


@contextmanager
def standing_for(env_id: str, factory: Factory) -> Iterator[None]:
    """Within the block, this id means this factory, which may be one that could not be imported."""
    token = _passed.set((env_id, factory))
    try:
        yield
    finally:
        _passed.reset(token)


def import_named(source: str, flag: str) -> ModuleType:
    """A module's name or a file's path."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    is_file = source.endswith(".py")
    if is_file and not Path(source).expanduser().is_file():
        raise UsageError(f"{flag} names the file {source}, which does not exist. Check the path.")
    if not is_file and (not source or source.startswith(".") or {"/", "\\"} & set(source)):
        raise UsageError(f"{flag} names {source}, which is no module. For a file, write path/file.py:Name.")
    with raised_by_users_code(f"importing {source}"):
        try:
            return import_file(Path(source).expanduser()) if is_file else importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            raise UsageError(
                f"{flag} names the module {source}, which cannot be imported ({first_line(error)}). "
                "It must be installed or in the working folder; or else write path/file.py:Name."
            ) from None


def find_factory(env_id: str) -> Factory | None:
    """The class or function that an id names, or None for a registered id. Either way its module is imported."""
    if (passed := _passed.get()) and passed[0] == env_id:
        return passed[1]
    source, _, name = env_id.rpartition(":")
    if not source:
        if env_id.endswith(".py"):
            raise UsageError(f"--env-id {env_id} names a file and nothing in it. Write {env_id}:Name.")
        return None
    module = import_named(source, "--env-id")
    if name in gym.registry or not name.isidentifier():
        return None
    if callable(factory := getattr(module, name, None)):
        return factory
    if source == "__main__":
        raise UsageError(
            f"{env_id} was defined in the program that trained it. Pass it again, as train(args, env=...)."
        )
    hint = did_you_mean(name, [*dir(module), *gym.registry])
    raise UsageError(f"--env-id {env_id}: {source} has no class, function or registered id {name}.{hint}")


def find_wrapper(name: str) -> Callable[..., Any]:
    """A name alone is one of Gymnasium's wrappers."""
    source, _, own_name = name.rpartition(":" if ":" in name else ".")
    module = import_named(source or "gymnasium.wrappers", "--wrappers")
    if not callable(wrapper := getattr(module, own_name, None)):
        raise UsageError(f"--wrappers: {module.__name__} has no {own_name}.{did_you_mean(own_name, dir(module))}")
    return wrapper


def _is_installed_function(named: Any) -> bool:
    """Whether it is a library's, and no environment or wrapper class. A checkpoint must not get such a thing called."""
    if isinstance(named, type) and issubclass(named, gym.Env | gym.vector.VectorEnv):
        return False
    file = getattr(inspect.getmodule(named), "__file__", None)
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")] + [Path(__file__).parents[1]]
    return file is None or any(Path(file).is_relative_to(folder) for folder in folders)


def check_stored_names(args: ScriptArgs, typed: Container[str]) -> None:
    """A resume imports the user's code that its run named, but would call `os:system` only if that were typed."""
    stored = [("--wrappers", name, find_wrapper(name)) for name in args.wrappers if "wrappers" not in typed]
    if "env_id" not in typed and ":" in args.env_id and (factory := find_factory(args.env_id)):
        stored.append(("--env-id", args.env_id, factory))
    for flag, name, named in stored:
        if _is_installed_function(named):
            raise UsageError(
                f"the checkpoint names {name}, a function of an installed package. If you trust it, give {flag} again."
            )


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def can_draw(factory: Callable[..., Any]) -> bool:
    """Whether it may be given a render mode."""
    parameters = inspect.signature(factory).parameters.values()
    return any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in parameters)


def check_arguments(function: Callable[..., Any], label: str, fix: str, *args: Any, **kwargs: Any) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"{label} cannot be called as asked ({error}). {fix}") from None


def build(factory: Factory, env_id: str, kwargs: Mapping[str, Any]) -> gym.Env | gym.vector.VectorEnv:
    check_arguments(factory, env_id, "Check --env-kwargs.", **kwargs)
    with raised_by_users_code(f"creating {env_id}"):
        env = factory(**kwargs)
    if not isinstance(env, gym.Env | gym.vector.VectorEnv):
        packages = {parent.__module__.split(".")[0] for parent in type(env).__mro__}
        fix = "It is written for the old gym package: wrap it in Shimmy's GymV21CompatibilityV0." * ("gym" in packages)
        fix += FOR_SEVERAL_AGENTS * ("pettingzoo" in packages)
        raise UsageError(f"{env_id} gave a {type(env).__name__}, which is no gymnasium.Env or VectorEnv. {fix}")
    prefix = "single_" * isinstance(env, gym.vector.VectorEnv)
    for name in (f"{prefix}observation_space", f"{prefix}action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise UsageError(f"{env_id} has no {name}. Set it to one of gymnasium.spaces.")
    if prefix and "num_envs" not in kwargs:
        env.close()
        raise UsageError(f"{env_id} gave a VectorEnv. Let it take num_envs, so that --num-envs can set its size.")
    return env


def wrapped(env: Any, wrappers: Mapping[str, Mapping[str, Any]]) -> Any:
    """The first wrapper is the innermost."""
    is_batch = isinstance(env, gym.vector.VectorEnv)
    for name, kwargs in wrappers.items():
        wrapper = find_wrapper(name)
        if (gym.Env if is_batch else gym.vector.VectorEnv) in getattr(wrapper, "__mro__", ()):
            ours = "gymnasium.wrappers.vector" if is_batch else "gymnasium.wrappers"
            raise UsageError(
                f"--wrappers: {name} does not fit a {type(env).__name__}. Use one such as those in {ours}."
            )
        check_arguments(wrapper, name, f"""Give its arguments as --wrappers '{{"{name}": {{...}}}}'.""", env, **kwargs)
        try:
            with raised_by_users_code(f"the wrapper {name}"):
                env = wrapper(env, **kwargs)
        except RunError as error:
            if wrapper.__module__.startswith("gymnasium."):
                raise UsageError(f"--wrappers: {error} Check that it fits this environment.") from None
            raise
        if not isinstance(env, gym.Env | gym.vector.VectorEnv):
            raise UsageError(f"--wrappers: {name} gave a {type(env).__name__}, where an environment should be.")
    return env
