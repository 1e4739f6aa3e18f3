"""Read a model, and turn its actuators into the position servos or motors that a policy commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from cleanrl_utils.base.errors import UsageError, did_you_mean

FULL_TORQUE_AT = 0.6  # radians: a motor's servo reaches its torque limit this far from its target
NO_LIMIT_FREQUENCY = 30.0  # radians a second: how fast a motor with no limit is made to follow
DAMPING_RATIO = 0.6
SLIDE = int(mujoco.mjtJoint.mjJNT_SLIDE)  # this kind of joint and the next, the hinge, have one degree of freedom


@contextmanager
def _refused_by_mujoco() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"MuJoCo cannot load the model: {' '.join(str(error).split()):.400}") from None


def read_model(source: str | Path) -> Any:
    """An MjSpec, from a file's path or from the XML itself."""
    with _refused_by_mujoco():
        if str(source).lstrip().startswith("<"):
            return mujoco.MjSpec.from_string(source)
        if not (path := Path(source).expanduser()).is_file():
            raise UsageError(f"there is no model file {path.absolute()}. Give the path of an MJCF file as `model`.")
        name = str(path.absolute().with_suffix(".xml"))  # MuJoCo goes by the ending, and knows no .mjcf or .XML
        return mujoco.MjSpec.from_file(name, include={name: path.read_bytes()})


def compiled(spec: Any) -> Any:
    with _refused_by_mujoco():
        return spec.compile()


def label(model: Any, kind: str, index: int) -> str:
    return getattr(model, kind)(index).name or f"{kind} {index}"


def find(model: Any, kind: str, name: str, count: int) -> int:
    """The number of the body, joint or key that an argument names."""
    names = [label(model, kind, index) for index in range(count)]
    if name not in names:
        hint = did_you_mean(name, names) or f" It has {', '.join(names[:30]) or 'none'}."
        raise UsageError(f"the model has no {kind} named {name}.{hint}")
    return names.index(name)


def posed(model: Any, qpos: np.ndarray) -> Any:
    """An MjData with the positions of all parts worked out."""
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    mujoco.mj_fwdPosition(model, data)
    return data


def within_limits(model: Any, qpos: np.ndarray) -> np.ndarray:
    """A joint that lies outside its range goes to the middle of it."""
    qpos = qpos.copy()
    for joint in np.flatnonzero(model.jnt_limited & (model.jnt_type >= SLIDE)):
        low, high = model.jnt_range[joint]
        if not low <= qpos[model.jnt_qposadr[joint]] <= high:
            qpos[model.jnt_qposadr[joint]] = (low + high) / 2
    return qpos


def for_each_actuator(values: Any, model: Any, name: str) -> np.ndarray:
    if np.size(values) not in (1, model.nu):
        raise UsageError(f"{name} takes one number, or one for each of the {model.nu} actuators, not {len(values)}.")
    return np.broadcast_to(np.asarray(values, float), model.nu)


class Drives:
    """What each actuator's joint or tendon allows, in its own units: radians and N m, or metres and N.

    Making this rewrites the model's actuators in those units, with a gear of 1.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        if model.nactuator != model.nu:
            raise UsageError('some actuators have several controls, or none. Give control="native".')
        travel, joint_limits, self._inertia, self._own_damping = map(np.array, zip(*map(self._read, range(model.nu))))
        gear, gain = model.actuator_gear[:, :1].copy(), model.actuator_gainprm[:, :1]
        bias = model.actuator_biasprm[:, :3] * (model.actuator_biastype[:, None] == mujoco.mjtBias.mjBIAS_AFFINE)
        self.is_servo = bias[:, 1] < 0
        self._stiffness, self._damping = (0 - bias[:, 1:] * gear**2).T
        controls = _range(model.actuator_ctrllimited, model.actuator_ctrlrange)
        with np.errstate(divide="ignore", invalid="ignore"):
            targets = np.sort((gain * controls + bias[:, :1]) / (-bias[:, 1:2] * gear))
        unlimited = np.array([-np.inf, np.inf])
        torques = np.sort(_range(model.actuator_forcelimited, model.actuator_forcerange) * gear)
        torques = _overlap(torques, np.where(self.is_servo[:, None], unlimited, np.sort(controls * gain * gear)))
        self.torques = _overlap(torques, joint_limits)  # [actuators, 2]
        self.targets = _overlap(travel, np.where(self.is_servo[:, None], targets, unlimited))  # [actuators, 2]
        model.actuator_gear[:, 0] = 1
        model.actuator_forcerange[:], model.actuator_forcelimited[:] = self.torques, np.isfinite(self.torques).all(1)
        model.actuator_ctrllimited[:] = model.actuator_actlimited[:] = False  # the action's bounds take their place

    def _read(self, index: int) -> tuple[Any, Any, float, float]:
        model = self._model
        own, part = model.actuator(index), model.actuator_trnid[index, 0]
        is_plain = own.gaintype == mujoco.mjtGain.mjGAIN_FIXED and own.gainprm[0] and own.gear[0]
        is_servo = own.biastype == mujoco.mjtBias.mjBIAS_AFFINE and own.biasprm[1] < 0
        is_motor = own.biastype == mujoco.mjtBias.mjBIAS_NONE or not own.biasprm.any()
        follows = (mujoco.mjtDyn.mjDYN_NONE, mujoco.mjtDyn.mjDYN_FILTER, mujoco.mjtDyn.mjDYN_FILTEREXACT)
        if is_plain and (is_servo or is_motor) and own.dyntype.item() in follows:
            if own.trntype == mujoco.mjtTrn.mjTRN_TENDON:
                travel = _range(model.tendon_limited, model.tendon_range)[part]
                limit = _range(model.tendon_actfrclimited, model.tendon_actfrcrange)[part]
                return travel, limit, 1 / model.tendon_invweight0[part], model.tendon_damping[part]
            is_joint = own.trntype.item() in (mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT)
            if is_joint and model.jnt_type[part] >= SLIDE:
                travel = _range(model.jnt_limited, model.jnt_range)[part]
                limit, dof = _range(model.jnt_actfrclimited, model.jnt_actfrcrange)[part], model.jnt_dofadr[part]
                return travel, limit, 1 / model.dof_invweight0[dof], model.dof_damping[dof]
        raise UsageError(
            f"the actuator {label(model, 'actuator', index)} is no motor or position actuator on a hinge, a slide or a "
            'tendon. Change it, or in a Robot of your own give control="native".'
        )

    def make_servos(self, stiffness: Any, damping: Any) -> tuple[np.ndarray, np.ndarray]:
        """torque = stiffness (target - position) - damping velocity. A position actuator keeps its own two gains."""
        model, strongest = self._model, np.abs(self.torques).max(1)
        chosen = np.where(strongest < np.inf, strongest / FULL_TORQUE_AT, self._inertia * NO_LIMIT_FREQUENCY**2)
        kp = np.where(self.is_servo, self._stiffness, chosen)
        kp = kp if stiffness is None else for_each_actuator(stiffness, model, "stiffness")
        chosen = np.maximum(0, 2 * DAMPING_RATIO * np.sqrt(kp * self._inertia) - self._own_damping)
        kd = np.where(self.is_servo, self._damping, chosen)
        kd = kd if damping is None else for_each_actuator(damping, model, "damping")
        model.actuator_biastype[:] = mujoco.mjtBias.mjBIAS_AFFINE
        model.actuator_gainprm[:, 0], model.actuator_biasprm[:, :3] = kp, np.stack([0 * kp, -kp, -kd], 1)
        if model.opt.integrator in (mujoco.mjtIntegrator.mjINT_EULER, mujoco.mjtIntegrator.mjINT_RK4):
            model.opt.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST  # stable however strong the damping is
        return kp, kd

    def make_motors(self) -> None:
        self._model.actuator_gainprm[:, 0], self._model.actuator_biasprm[:] = 1, 0


def _range(is_limited: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    return np.where(is_limited[:, None], ranges, [-np.inf, np.inf])


def _overlap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.stack([np.maximum(first[:, 0], second[:, 0]), np.minimum(first[:, 1], second[:, 1])], 1)


def bounds_around(home: np.ndarray, reach: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    home = home.clip(*allowed.T)
    return _overlap(np.stack([home - reach, home + reach], 1), allowed)


def native_bounds(model: Any) -> np.ndarray:
    return _range(model.actuator_ctrllimited, model.actuator_ctrlrange)
