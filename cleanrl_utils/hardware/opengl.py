"""Find an OpenGL back end for MuJoCo. It reads MUJOCO_GL once, on import, and never falls back by itself."""

import ctypes
import functools
import importlib
import os
import re
import subprocess
import sys
from contextlib import suppress
from typing import Any

from cleanrl_utils.base.errors import UsageError, warn

PROBE = """
import mujoco
mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 16, 16).render()
"""


@functools.cache
def _works(backend: str) -> bool:
    """Tried in another process, because a back end that fails leaves this one unable to import MuJoCo."""
    try:
        command, environment = [sys.executable, "-c", PROBE], os.environ | {"MUJOCO_GL": backend}
        return subprocess.run(command, env=environment, capture_output=True, timeout=60).returncode == 0
    except subprocess.TimeoutExpired:
        return False


@functools.cache
def load_triton_first() -> None:
    """Call before a simulator is imported, since that may load Mesa's renderer.

    Torch's CUDA build imports Triton when an optimiser is made. Triton and Mesa each bring an LLVM, and the process
    crashes if Mesa's was loaded first.
    """
    if "OpenGL" not in sys.modules:  # if it is too late, the import would only bring the crash forward
        with suppress(ImportError):
            importlib.import_module("triton")


def _first_that_works() -> str | None:
    return next(filter(_works, ["glfw"] * bool(os.environ.get("DISPLAY")) + ["egl", "osmesa"]), None)


def offer_opengl() -> None:
    """For a user's environment, which may or may not draw with `mujoco.Renderer`, and may have imported it already."""
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL") and (backend := _first_that_works()):
        os.environ["MUJOCO_GL"] = backend
        if contexts := sys.modules.get("mujoco.rendering.classic.gl_context"):
            importlib.reload(contexts)


def ensure_opengl() -> None:
    if sys.platform != "linux":  # the other systems always have one
        return
    chosen = os.environ.get("MUJOCO_GL")
    if chosen and not _works(chosen):
        raise UsageError(f"MuJoCo cannot render with MUJOCO_GL={chosen}. Unset it, and a back end will be found.")
    if not (backend := chosen or _first_that_works()):
        raise UsageError(
            "MuJoCo needs OpenGL for this, and none was found. On Debian or Ubuntu, run: "
            "apt install libegl1 libgl1 libopengl0 libgl1-mesa-dri (or: apt install libosmesa6)"
        )
    if backend not in (chosen, "glfw", getattr(sys.modules.get("dm_control._render"), "BACKEND", backend)):
        raise UsageError(f"dm_control was imported before a renderer was chosen. Set MUJOCO_GL={backend}.")
    os.environ["MUJOCO_GL"] = backend


@functools.cache
def load_egl_first() -> bool:
    """Call before EnvPool is imported. Its MuJoCo ends the process at the first frame, unless this has worked."""
    with suppress(OSError):
        return "envpool" not in sys.modules and bool(ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL))
    return False


def ensure_envpool_draws() -> None:
    if sys.platform == "linux" and not _works("egl"):
        raise UsageError("EnvPool draws with EGL. On Debian or Ubuntu, run: apt install libegl1 libgl1-mesa-dri")
    if sys.platform == "linux" and not load_egl_first():
        raise UsageError("EnvPool cannot draw, since it was imported before this library. Leave that import out.")


@functools.cache
def _warn_once(message: str) -> None:
    if "settotalmass" not in message:  # our cap on MuJoCo's version covers that
        warn(f"MuJoCo: {message}")


def report_mujoco_warnings() -> None:
    """Once for each kind, and not into a MUJOCO_LOG.TXT in the working folder."""
    import mujoco

    mujoco.set_mju_user_warning(lambda message: _warn_once(re.sub(r" at DOF \d+| Time = [\d.]+", "", message)))


def render_quickly(model: Any, width: int, height: int) -> None:
    """Turn off shadows, anti-aliasing and reflections, which take most of a frame's time without a GPU."""
    model.vis.quality.shadowsize = model.vis.quality.offsamples = 0
    model.mat_reflectance[:] = 0
    buffer = model.vis.global_
    buffer.offwidth, buffer.offheight = max(buffer.offwidth, width), max(buffer.offheight, height)
