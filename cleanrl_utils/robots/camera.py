"""Draw a robot, from a view that is chosen by its size and that follows it if it floats."""

import copy
from typing import Any

import mujoco
import numpy as np

from cleanrl_utils.hardware.opengl import ensure_opengl, offer_opengl, render_quickly
from cleanrl_utils.robots.models import posed

WIDTH, HEIGHT = 480, 360
VIDEO_CAMERA = "video"  # a model's camera of this name is used instead


class Camera:
    def __init__(self, model: Any, home: np.ndarray) -> None:
        offer_opengl()
        ensure_opengl()
        self._model = model = copy.copy(model)
        render_quickly(model, WIDTH, HEIGHT)
        self._renderer = mujoco.Renderer(model, HEIGHT, WIDTH)
        floating = np.flatnonzero(model.body_dofnum == 6)
        self._followed = next((body for body in floating if body in model.body_parentid), None)  # no loose object
        moves = model.body_weldid[model.geom_bodyid] > 0
        if self._followed is not None:
            moves = model.body_rootid[model.geom_bodyid] == self._followed
        places = posed(model, home).geom_xpos[moves] if moves.any() else model.stat.center[None]
        self._view = view = mujoco.MjvCamera()
        view.lookat[:] = (places.min(0) + places.max(0)) / 2
        radius = np.linalg.norm(places - view.lookat, axis=1) + (model.geom_rbound[moves] if moves.any() else 1)
        view.distance, view.azimuth, view.elevation = 3.2 * radius.max(), 120, -20
        if (own := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, VIDEO_CAMERA)) >= 0:
            view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, own

    def picture(self, model: Any, data: Any) -> np.ndarray:
        for field in ("geom_size", "geom_rgba", "site_size", "site_rgba"):  # which a task may change
            getattr(self._model, field)[:] = getattr(model, field)
        if self._followed is not None:
            self._view.lookat[:2] = data.xpos[self._followed, :2]
        self._renderer.update_scene(data, self._view)
        return self._renderer.render()

    def close(self) -> None:
        self._renderer.close()
