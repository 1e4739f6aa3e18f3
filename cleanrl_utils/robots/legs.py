"""Find a legged robot's base, feet and standing pose from the shape of its model. No name plays a part."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.robots.models import find, label, posed, within_limits

NEAR = 0.05  # of the robot's size: a part this close to the ground, when the lowest touches it, stands on it
SOLE = 0.005  # and the points this close to a foot's lowest are its sole
STRAIGHT = 0.15  # of its length: a leg that shortens by less than this for each radian cannot lift its foot
FOLDED, BENT = 0.45, 0.62  # of the sum of its links: a leg this short has to be stretched, and this is to how much


@dataclass
class Leg:
    foot: int  # the body
    sole: np.ndarray  # in that body's frame
    joints: list[int]  # those that move no other foot, from the hip down
    length: float  # from the hip to the sole, when it stands


def driven_joints(model: Any) -> set[int]:
    """Those that an actuator moves, directly or by a tendon."""
    data = posed(model, model.qpos0)
    return set(model.dof_jntid[data.moment_colind[: data.moment_rownnz.sum()]].tolist())


def find_base(model: Any, name: str | None) -> int:
    driven = {model.body_rootid[model.jnt_bodyid[joint]] for joint in driven_joints(model)}
    if not driven:
        raise UsageError("the model has no actuators on its joints. Add a <motor> or <position> for each leg joint.")
    floating = set(model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]) & driven
    if name is not None:
        if (base := find(model, "body", name, model.nbody)) not in floating:
            raise UsageError(f"base must name a body that has a free joint and carries the legs, and {name} does not.")
        floating = {base}
    if not floating:
        raise UsageError("the robot has no floating base, so it cannot walk. Give its trunk a <freejoint/>.")
    if len(floating) > 1:
        names = " and ".join(label(model, "body", body) for body in sorted(floating))
        raise UsageError(f"the model has several robots: {names}. Keep one, or name it as base.")
    return int(floating.pop())


def has_floor(model: Any, base: int) -> bool:
    """Whether there is anything fixed that the robot would touch on its way down."""
    return Ground(model, base).lowered(within_limits(model, model.qpos0)) is not None


class Ground:
    """Sets the robot down on whatever lies beneath it."""

    def __init__(self, model: Any, base: int) -> None:
        self.model, self.base, self._data = model, base, mujoco.MjData(model)
        self._height = model.jnt_qposadr[model.body_jntadr[base]] + 2
        data, own = posed(model, model.qpos0), model.body_rootid[model.geom_bodyid] == base
        distances = np.linalg.norm(data.geom_xpos - data.xpos[base], axis=1) + model.geom_rbound
        self.size = float(distances[own].max(initial=0))

    def contacts(self, qpos: np.ndarray, height: float) -> list[tuple[int, np.ndarray, float]]:
        """With the base at this height: each of its bodies in the ground, the point on it, and how deep that is."""
        model, data, found = self.model, self._data, []
        data.qpos[:], data.qpos[self._height] = qpos, height
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        for contact in data.contact:
            ground, own = sorted(model.geom_bodyid[contact.geom], key=lambda body: model.body_weldid[body])
            if model.body_weldid[ground] == 0 and model.body_rootid[own] == self.base and contact.dist < 0:
                point = contact.pos + np.array([0, 0, contact.dist / 2]) - data.xpos[model.body_weldid[own]]
                own = model.body_weldid[own]
                found.append((int(own), data.xmat[own].reshape(3, 3).T @ point, -contact.dist))
        return found

    def lowered(self, qpos: np.ndarray) -> np.ndarray | None:
        """The pose with its lowest point on the ground, or None if there is no ground."""
        heights = qpos[self._height] + self.size * np.arange(2, -20, -0.1)
        low = next((height for height in heights if self.contacts(qpos, height)), None)
        if low is None:
            return None
        high = low + 0.1 * self.size
        for _ in range(12):
            middle = (low + high) / 2
            low, high = (middle, high) if self.contacts(qpos, middle) else (low, middle)
        qpos = qpos.copy()
        qpos[self._height] = high
        return qpos

    def soles(self, qpos: np.ndarray, depth: float) -> dict[int, np.ndarray]:
        """Of the bodies that come within `depth` of the ground in a lowered pose."""
        touching = self.contacts(qpos, qpos[self._height] - depth)
        soles = {}
        for body in sorted({body for body, _, _ in touching}):
            own = [(point, deep) for each, point, deep in touching if each == body]
            deepest = max(deep for _, deep in own)
            soles[body] = np.mean([point for point, deep in own if deep > deepest - SOLE * self.size], 0)
        return soles


def _chain(model: Any, body: int) -> list[int]:
    """The bodies from the base down to this one."""
    return [*_chain(model, model.body_parentid[body]), int(body)] if body else []


def sole_places(data: Any, legs: Sequence[Leg]) -> np.ndarray:
    return np.array([data.xpos[leg.foot] + data.xmat[leg.foot].reshape(3, 3) @ leg.sole for leg in legs])


def _legs_in(ground: Ground, qpos: np.ndarray, named: list[int]) -> list[Leg]:
    """The legs of a lowered pose. Raises UsageError if it does not stand on any."""
    model = ground.model
    soles = ground.soles(qpos, NEAR * ground.size)
    if ground.base in soles:
        raise UsageError("its base lies on the ground")
    feet = named or [body for body in soles if not any(body in _chain(model, other)[:-1] for other in soles)]
    if raised := [foot for foot in feet if foot not in soles]:
        raise UsageError(f"{label(model, 'body', raised[0])} is off the ground, or has no shape that collides")
    chains = {foot: _chain(model, foot) for foot in feet}
    legs, driven, data = [], driven_joints(model), posed(model, qpos)
    for foot, chain in chains.items():
        shared = {ground.base}.union(*(other for each, other in chains.items() if each != foot))
        joints = [joint for joint in range(model.njnt) if model.jnt_bodyid[joint] in set(chain) - shared]
        if len(driven.intersection(joints)) < 2:
            raise UsageError(f"it rests on {label(model, 'body', foot)}, and a leg needs two driven joints to step")
        legs.append(leg := Leg(foot, soles[foot], joints, 0.0))
        leg.length = float(np.linalg.norm(sole_places(data, [leg])[0] - data.xanchor[joints[0]]))
    places, centre = sole_places(data, legs)[:, :2], data.subtree_com[ground.base, :2]
    if np.linalg.norm(centre - centre.clip(places.min(0), places.max(0))) > 3 * NEAR * ground.size:
        raise UsageError(f"its weight is not above {' and '.join(label(model, 'body', foot) for foot in feet)}")
    return legs


def _rise(model: Any, data: Any, leg: Leg, is_one_of_many: bool) -> float:
    """How far a foot has to come up, or down, for its leg to have room both ways."""
    place, slope = sole_places(data, [leg])[0], np.zeros((3, model.nv))
    mujoco.mj_jac(model, data, slope, None, place, leg.foot)
    along = place - data.xanchor[leg.joints[0]]
    shortening = np.abs(along @ slope[:, model.jnt_dofadr[leg.joints]]).max() / leg.length
    if shortening < STRAIGHT * leg.length and -along[2] > 0.8 * leg.length:
        return (0.3 if is_one_of_many else 0.06) * leg.length
    links = np.linalg.norm(np.diff([*data.xanchor[leg.joints], place], axis=0), axis=1).sum()
    return leg.length - BENT * links if leg.length < FOLDED * links else 0.0


def _bent(model: Any, qpos: np.ndarray, legs: list[Leg]) -> np.ndarray:
    """Bend each leg that is straight, and stretch each that is folded. Its foot moves straight up or down."""
    data, bent = posed(model, qpos), within_limits(model, qpos)
    slope, turn = np.zeros((2, 3, model.nv))
    for leg, place in zip(legs, sole_places(data, legs)):
        joints = [joint for joint in leg.joints if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_HINGE]
        angles, dofs = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        if not (rise := _rise(model, data, leg, len(legs) > 2)):
            continue
        target = place + np.array([0, 0, rise])
        low, high = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-np.pi, np.pi]).T
        bent[angles] += 0.3 * ((low + high) / 2 - bent[angles]) - 0.02  # off the straight line, to the side with room
        level = leg.length * (len(joints) > 3)  # a foot with an ankle stays flat
        for _ in range(100):  # damped least squares
            now = posed(model, bent)
            mujoco.mj_jac(model, now, slope, turn, at := sole_places(now, [leg])[0], leg.foot)
            before, after = (each.xmat[leg.foot].reshape(3, 3) for each in (data, now))
            error = np.append(target - at, level * np.cross(after.T, before.T).sum(0) / 2)
            matrix = np.vstack([slope, level * turn])[:, dofs]
            move = np.linalg.solve(matrix.T @ matrix + (0.1 * leg.length) ** 2 * np.eye(len(dofs)), matrix.T @ error)
            bent[angles] = np.clip(bent[angles] + move / 2, low + 0.05 * (high - low), high - 0.05 * (high - low))
    return bent


def find_stance(model: Any, base: int, keyframe: str | None, feet: Sequence[str]) -> tuple[np.ndarray, list[Leg], str]:
    """The standing pose, its legs, and where it is from.

    That is the first keyframe that stands, unless the model's own pose stands on more feet.
    """
    ground = Ground(model, base)
    named = [int(model.body_weldid[find(model, "body", name, model.nbody)]) for name in feet]
    keys = range(model.nkey) if keyframe is None else [find(model, "key", keyframe, model.nkey)]
    poses = [(f"the keyframe {label(model, 'key', key)}", model.key_qpos[key], False) for key in keys]
    if keyframe is None:
        poses = [pose for pose in poses if (pose[1] != model.qpos0).any()]
        poses += [("the model's own pose", qpos, True) for qpos in (model.qpos0, within_limits(model, model.qpos0))]
    standing: dict[bool, tuple[np.ndarray, list[Leg], str, bool]] = {}
    problems = {}
    for source, given, is_own in poses:
        try:
            if (qpos := ground.lowered(given)) is None:
                raise UsageError("no shape of it collides with the floor")
            standing.setdefault(is_own, (qpos, _legs_in(ground, qpos, named), source, is_own))
        except UsageError as problem:
            problems[source] = problem
    if not standing:
        reasons = "; ".join(f"in {source}, {problem}" for source, problem in problems.items())
        raise UsageError(f"the robot does not stand on legs: {reasons}. Add a <keyframe> in which it does.")
    qpos, legs, source, is_own = max(standing.values(), key=lambda stance: len(stance[1]))
    if is_own and (bent := ground.lowered(_bent(model, qpos, legs))) is not None and (bent != qpos).sum() > 1:
        with suppress(UsageError):
            return bent, _legs_in(ground, bent, [leg.foot for leg in legs]), f"{source}, with its legs bent"
    return qpos, legs, source


def alternating_gait(places: np.ndarray) -> np.ndarray:
    """When in the cycle each foot lifts. Neighbours take turns, which is a trot on four legs and a tripod on six."""
    x, y = (places - places.mean(0))[:, :2].T
    around = np.argsort(np.argsort(np.arctan2(y, x)))
    return around * (len(places) // 2) / len(places) % 1
