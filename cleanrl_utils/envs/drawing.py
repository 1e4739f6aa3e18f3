"""Let an environment draw, for a video or for an observation of pixels, with or without a display."""

import os
import sys
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.registry import find_spec, is_gym_mujoco, is_stock
from cleanrl_utils.envs.simulator import OneOfVector
from cleanrl_utils.hardware.opengl import ensure_opengl, offer_opengl, render_quickly

NEEDS_OPENGL_TO_RESET = {"dm_control/quadruped-escape-v0"}  # it uploads a new terrain to the renderer
OBSERVED_SIDE = 84


def _observes_pixels(args: ScriptArgs) -> bool:
    return any(name.endswith("AddRenderObservation") for name in args.wrappers)


def render_mode(args: ScriptArgs) -> str | None:
    return args.env_kwargs.get("render_mode") or args.render_mode or ("rgb_array" if _observes_pixels(args) else None)


def prepare_to_draw(args: ScriptArgs) -> None:
    """Call before the environment is looked up, since dm_control reads MUJOCO_GL when it is imported."""
    will_draw = render_mode(args) or args.capture_video
    if args.env_id.startswith("dm_control/") and (will_draw or args.env_id in NEEDS_OPENGL_TO_RESET):
        ensure_opengl()
    if will_draw and not is_stock(find_spec(args.env_id)):
        offer_opengl()
    allow_for_no_display(args)


def allow_for_no_display(args: ScriptArgs) -> None:
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if render_mode(args) and not has_display:
        # Or pygame prints errors as it looks for devices. Under the video driver "dummy", some tasks draw nothing.
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def drawing_arguments(spec: EnvSpec, args: ScriptArgs) -> dict[str, Any]:
    """For a registered task, beneath --env-kwargs. What the policy may see must not depend on --video-size."""
    if not (mode := render_mode(args)):
        return {}
    size = {"width": args.video_size, "height": args.video_size * 3 // 4}
    if _observes_pixels(args) or "render_mode" in args.env_kwargs:
        size = dict.fromkeys(size, OBSERVED_SIDE)
    if spec.namespace == "dm_control":
        return {"render_mode": mode, "render_kwargs": size | {"camera_id": 0}}
    return {"render_mode": mode} | (size if is_gym_mujoco(spec) else {})


def draw_quickly(env: gym.Env, spec: EnvSpec, kwargs: dict[str, Any]) -> None:
    """For a stock MuJoCo task that was made with these arguments."""
    if kwargs.get("render_mode") and is_stock(spec) and (simulation := mujoco_simulation(env)):
        size = kwargs.get("render_kwargs", kwargs)
        ensure_opengl()
        render_quickly(simulation[0], size["width"], size["height"])


def mujoco_simulation(env: gym.Env) -> tuple[Any, Any] | None:
    """The MjModel and MjData behind an environment, if it has them."""
    inner: Any = env.unwrapped
    if isinstance(inner, OneOfVector):
        return inner.simulation()
    if hasattr(inner, "physics") and hasattr(inner.physics, "model"):
        return inner.physics.model.ptr, inner.physics.data.ptr
    if type(getattr(inner, "model", None)).__name__ == "MjModel":
        return inner.model, inner.data
    return None
