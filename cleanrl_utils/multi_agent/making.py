"""Make the PettingZoo environment that the flags describe."""

import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any

from cleanrl_utils.base.errors import UsageError, did_you_mean, first_line, import_extra, raised_by_users_code
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs import drawing, own_code

EXTRA = "multi-agent"
CHECKS = ("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "ClipOutOfBoundsWrapper", "TerminateIllegalWrapper")


def _registered(env_id: str) -> tuple[str, Any]:
    """The interface, parallel if there is one, and the spec. The namespace may be left out, and _v3 is -v3."""
    pettingzoo = import_extra("pettingzoo", EXTRA)
    name = re.sub(r"_v(\d+)$", r"-v\1", env_id.rpartition(":")[2])
    if importlib.util.find_spec("mpe2") or name.startswith(("mpe", "simple_")):
        import_extra("mpe2", EXTRA)  # which registers its tasks
    known = {key: ("aec", spec) for key, spec in pettingzoo.aec_registry.items()}
    known |= {key: ("parallel", spec) for key, spec in pettingzoo.parallel_registry.items()}
    alike = [key for key in known if key.rpartition("/")[2] == re.split("[/.]", name)[-1]]
    if name in known or len(alike) == 1:
        return known[name if name in known else alike[0]]
    raise UsageError(
        f"--env-id {env_id} is not a PettingZoo id.{did_you_mean(name, known)} For your own game, write "
        "file.py:function. A task for one agent goes to ppo.py or ppo_continuous_action.py."
    )


def _find_factory(env_id: str) -> Callable[..., Any] | None:
    """None for a registered id, which after `module:` may look like the name of a function."""
    try:
        return own_code.find_factory(env_id)
    except UsageError as error:
        try:
            _registered(env_id)
        except UsageError:
            raise error from None
        if ":" in env_id:
            own_code.import_named(env_id.rpartition(":")[0], "--env-id")
        return None


def _make_registered(env_id: str, kwargs: dict[str, Any]) -> Any:
    import pettingzoo

    interface: Any
    interface, spec = _registered(env_id)
    with raised_by_users_code(f"creating {env_id}"):
        try:
            return pettingzoo.make(interface, spec, **kwargs)
        except Exception as error:
            if ":" in env_id:
                raise
            if isinstance(missing := error.__cause__ or error, ImportError):
                raise UsageError(
                    f'{env_id} needs a package ({first_line(missing)}). Run: pip install "pettingzoo[{spec.namespace}]"'
                ) from None
            fix = " Check --env-kwargs." * bool(kwargs)
            raise UsageError(f"{env_id} cannot be created ({first_line(error)}).{fix}") from None


def _call(factory: Callable[..., Any], args: ScriptArgs, mode: dict[str, str]) -> Any:
    kwargs = args.env_kwargs | (mode if own_code.can_draw(factory) else {})
    own_code.check_arguments(factory, args.env_id, "Check --env-kwargs.", **kwargs)
    with raised_by_users_code(f"creating {args.env_id}"):
        return factory(**kwargs)


def _checked(env: Any, source: str) -> Any:
    import pettingzoo

    if not isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
        raise UsageError(
            f"{source} gave a {type(env).__name__}, which is no PettingZoo ParallelEnv or AECEnv. "
            "A task for one agent goes to ppo.py or ppo_continuous_action.py."
        )
    return env


def load_game(args: ScriptArgs) -> Any:
    """A ParallelEnv or an AECEnv, with --wrappers."""
    import_extra("pettingzoo", EXTRA)
    for name in ("read_as", "vector_env"):
        if getattr(args, name):
            raise UsageError(f"--{name.replace('_', '-')} does not apply to a PettingZoo game. Leave it out.")
    drawing.allow_for_no_display(args)
    mode = {"render_mode": args.render_mode} if args.render_mode else {}
    factory = _find_factory(args.env_id)
    env = _call(factory, args, mode) if factory else _make_registered(args.env_id, args.env_kwargs | mode)
    env = _checked(env, args.env_id)
    for name, kwargs in args.wrappers.items():
        wrapper = own_code.find_wrapper(name)
        if wrapper.__module__.startswith("gymnasium."):
            raise UsageError(f"--wrappers: {name} is for one agent. Use PettingZoo's wrappers, or SuperSuit's.")
        own_code.check_arguments(wrapper, name, "Check its arguments in --wrappers.", env, **kwargs)
        with raised_by_users_code(f"the wrapper {name}"):
            env = _checked(wrapper(env, **kwargs), f"--wrappers: {name}")
    return env


def layers_of(env: Any) -> Iterator[Any]:
    """A game and all that it wraps, the outermost first."""
    from pettingzoo import AECEnv, ParallelEnv

    while isinstance(env, AECEnv | ParallelEnv):
        yield env
        env = vars(env).get("aec_env", vars(env).get("env"))


def without_checks(env: Any) -> Any:
    """Without PettingZoo's outer wrappers that catch a wrong action. None is ever sent, and they are slow."""
    from pettingzoo.utils import wrappers

    while type(env) in [getattr(wrappers, name) for name in CHECKS]:
        env = env.env
    return env
