"""`Walk-v0`: any legged robot follows commands to go forwards, go sideways and turn."""

import math
from pathlib import Path
from typing import Annotated, Any

import mujoco
import numpy as np

from cleanrl_utils.config import rules
from cleanrl_utils.config.rules import NonNegativeFloat, PositiveFloat
from cleanrl_utils.robots import legs, models
from cleanrl_utils.robots.robot import Robot, Terms

USUAL_LEG = 0.28  # metres from hip to foot. Speeds and times go by the root of a leg's length, as a pendulum's do.
COMMAND_SECONDS = 5.0
STANDING_SHARE = 0.1  # of the commands
SINE_AND_COSINE = np.array([0, np.pi / 2])  # shifts of the phase
PREFIX = "walk/"  # of the names of what is added to the model
TWO_FEET = "  It has to balance, which walk.yaml is not sized for. Raise --gamma and --total-timesteps."
WEIGHTS = {
    "velocity": 1.5,
    "turning": 0.75,
    "stepping": 1.0,
    "contact": 0.5,
    "slip": -0.5,
    "tilt": -3.0,
    "bounce": -0.5,
    "height": -5.0,
    "posture": -0.3,
    "jerk": -0.4,
    "effort": -0.1,
    "bumps": -0.5,
}


class Walk(Robot):
    """The base's frame is level when the robot stands, with x ahead and y to its left."""

    model = str(Path(__file__).with_name("quadruped.xml"))
    substeps = 4
    lagged = True
    action_range = 0.6
    friction = (0.6, 1.4)
    mass = (0.85, 1.15)
    gains = (0.85, 1.15)
    delay = (0.0, 0.015)
    push = 0.3

    base: str | None = None  # the floating body; by default the one that carries the actuators
    feet: tuple[str, ...] = ()  # the bodies that it stands on; by default the lowest ones in the standing pose
    heading: rules.FiniteFloat = 0.0  # where the robot faces in that pose, in degrees from x towards y
    leg_length: PositiveFloat | None = None  # metres from hip to foot, from which the next four and the rate follow
    speed: NonNegativeFloat | None = None  # the fastest command forwards and back, in m/s; sideways it is half of it
    period: PositiveFloat | None = None  # seconds in which each foot takes one step
    lift: PositiveFloat | None = None  # how high a foot is to swing, in metres
    tolerance: Annotated[tuple[float, float] | None, rules.POSITIVE] = None  # a success's mean errors, in m/s and rad/s
    turn: NonNegativeFloat = 1.0  # the fastest command to turn, in rad/s
    gait: Annotated[tuple[float, ...], rules.FRACTION] = ()  # when in the period each foot lifts; by default by turns
    command: Annotated[tuple[float, float, float] | None, rules.FINITE] = None  # one command, in place of random ones
    weights: dict[str, float] = {}  # of the reward's terms, laid over the usual ones

    sensor_noise = {"gravity": 0.03, "gyro": 0.1, "positions": 0.01, "velocities": 0.5}
    units = {
        "command": "m/s forwards, m/s to the left, rad/s to the left",
        "clock": "sin and cos of 2 pi t / period, or zeros to stand",
        "gravity": "the unit vector that points down, in the base's frame",
        "gyro": "rad/s, in the base's frame",
        "positions": "rad, in the order of the actuators",
        "velocities": "rad/s, in that order",
        "last_action": "the action before this one; at first the standing pose",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.metadata["interface"] |= {"period_s": self._period, "standing_pose": self.home_positions.round(4).tolist()}

    def edit(self, spec: Any) -> None:
        model = models.compiled(spec)
        self._base = legs.find_base(model, self.base)
        self._adds_floor = not legs.has_floor(model, self._base)
        if self._adds_floor:
            _add_floor(spec)
            model = models.compiled(spec)
        self._stance, self._legs, self._source = legs.find_stance(model, self._base, self.keyframe, self.feet)
        self._foot_names = [models.label(model, "body", leg.foot) for leg in self._legs]
        self._base_name = models.label(model, "body", self._base)
        data = models.posed(model, self._stance)
        self._soles = legs.sole_places(data, self._legs)
        self._height = float(data.xpos[self._base, 2] - self._soles[:, 2].mean())
        self._choose_scales()
        self._add_sensors(spec, data.xmat[self._base].reshape(3, 3))

    def _choose_scales(self) -> None:
        if self.gait and len(self.gait) != len(self._legs):
            raise self.refusal("gait", f"takes a number for each of the feet {', '.join(self._foot_names)}")
        if unknown := self.weights.keys() - WEIGHTS.keys():
            raise self.refusal("weights", f"takes {', '.join(WEIGHTS)}, and not {min(unknown)}")
        if not all(isinstance(weight, int | float) and math.isfinite(weight) for weight in self.weights.values()):
            raise self.refusal("weights", "takes a number for each term")
        self._leg = self.leg_length or float(np.mean([leg.length for leg in self._legs]))
        size = math.sqrt(self._leg / USUAL_LEG)
        self._unit = 1.0 if size > 0.9 else round(size, 2)  # m/s. A large robot need not run.
        self._speed = self._unit if self.speed is None else self.speed
        self._period = self.period or round(0.45 * size, 2)
        self._lift = self.lift or (0.22 if len(self._legs) > 2 else 0.1) * self._leg
        self._tolerance = self.tolerance or (0.25 * self._unit, 0.4)
        self._gait = np.array(self.gait or legs.alternating_gait(self._soles))
        self._weights = np.array([*(WEIGHTS | self.weights).values()])[:, None]
        self.rate = self.rate or 10 * round(5 / self._unit)

    def _add_sensors(self, spec: Any, base_rotation: np.ndarray) -> None:
        def add_sensor(kind: Any, on: Any, name: str, **options: Any) -> None:
            spec.add_sensor(name=f"{PREFIX}{len(spec.sensors)}", type=kind, objtype=on, objname=name, **options)

        base, feet = spec.bodies[self._base], [spec.bodies[leg.foot] for leg in self._legs]
        cos, sin, level = math.cos(math.radians(self.heading)), math.sin(math.radians(self.heading)), np.empty(4)
        mujoco.mju_mat2Quat(level, (base_rotation.T @ [[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]).ravel())
        base.add_site(name=f"{PREFIX}base", quat=level, group=5)
        soles = [f"{PREFIX}foot {index}" for index in range(len(feet))]
        for name, foot, leg in zip(soles, feet, self._legs):
            foot.add_site(name=name, pos=leg.sole, group=5)
        self._first_sensor, sensor, on = len(spec.sensors), mujoco.mjtSensor, mujoco.mjtObj
        for kind in (sensor.mjSENS_VELOCIMETER, sensor.mjSENS_GYRO):
            add_sensor(kind, on.mjOBJ_SITE, f"{PREFIX}base")
        for kind in (sensor.mjSENS_FRAMEPOS, sensor.mjSENS_FRAMELINVEL):
            for name in soles:
                add_sensor(kind, on.mjOBJ_SITE, name)
        for index, body in enumerate([*feet, base]):  # each counts the contacts of a body and all that hangs from it
            body.name = body.name or f"{PREFIX}body {index}"
            add_sensor(sensor.mjSENS_CONTACT, on.mjOBJ_XBODY, body.name, intprm=[1, 0, 1])

    def first_pose(self, model: Any) -> np.ndarray:
        return self._stance

    def setup(self) -> None:
        model, count, feet = self.sim.model, self.num_envs, len(self._legs)
        readings = self.sim.sensordata[:, model.sensor_adr[self._first_sensor] :]
        self._velocity, self._gyro, places, speeds, self._contacts = np.split(
            readings, np.cumsum([3, 3, 3 * feet, 3 * feet]), axis=1
        )
        self._foot_z, self._foot_velocity = places[:, 2::3], speeds.reshape(count, feet, 3)[..., :2]
        site = model.site(f"{PREFIX}base").id
        self._up, self._z = self.sim.site_xmat[:, site, 6:], self.sim.site_xpos[:, site, 2]
        # Products with these give means, in a fraction of the time that `mean` takes on such small arrays.
        self._mean_foot = np.full(feet, 1 / feet)
        self._mean_range = 1 / (model.nu * np.maximum((self._high - self._low) / 2, 1e-6) ** 2)  # of squared shares
        self._all, self._lifts_at = np.arange(count), 2 * np.pi * self._gait
        self._above_ground = np.zeros(count)  # the base's height
        self._torque = model.body_subtreemass[self._base] * 9.81 * self._leg / feet  # about what a leg bears
        self._hold = round(COMMAND_SECONDS * self._unit / self.dt)
        self._commands = np.zeros((count, self.max_episode_steps // self._hold + 2, 3))
        self._ground = np.zeros((count, feet))  # the height at which each foot last touched
        self._errors = np.zeros((count, 2))  # summed over the episode
        self._command = np.zeros((count, 3))

    def start(self, ids: np.ndarray) -> None:
        random, shape = self.np_random, (len(ids), self._commands.shape[1])
        commands = random.uniform(-1, 1, (*shape, 3)) * [self._speed, self._speed / 2, self.turn]
        stands = random.random(shape) < STANDING_SHARE
        self._commands[ids] = self.command or commands * ~stands[..., None]
        self._command[ids] = self._commands[ids, 0]
        self._ground[ids], self._above_ground[ids], self._errors[ids] = self._soles[:, 2], self._height, 0.0

    def advance(self) -> None:
        self._touches = self._contacts[:, :-1] > 0
        np.copyto(self._ground, self._foot_z, where=self._touches)
        self._above_ground = self._z - self._ground @ self._mean_foot
        self._has_fallen = (self._up[:, 2] < 0.5) | (self._above_ground < self._height / 2)
        self._miss = np.hypot(*(self._velocity[:, :2] - self._command[:, :2]).T)
        self._turn_miss = np.abs(self._gyro[:, 2] - self._command[:, 2])
        self._errors[:, 0] += self._miss
        self._errors[:, 1] += self._turn_miss
        self._walked = self._walks()
        turn = np.minimum(self.age // self._hold, self._commands.shape[1] - 1)
        self._command = self._commands[self._all, turn]

    def _walks(self) -> np.ndarray:  # [envs, 1]
        return _squared(self._command)[:, None] > 0

    def _phase(self) -> np.ndarray:  # [envs, 1]
        return (2 * np.pi * self.dt / self._period * self.age)[:, None]

    def observe(self) -> Terms:
        return {
            "command": self._command,
            "clock": np.sin(self._phase() + SINE_AND_COSINE) * self._walks(),
            "gravity": -self._up,
            "gyro": self._gyro,
            "positions": self.positions,
            "velocities": self.velocities,
            "last_action": self.action,
        }

    def observe_for_critic(self) -> Terms:
        return {
            "base_velocity": self._velocity,
            "base_height": self._above_ground,
            "foot_heights": self._foot_z - self._ground,
            "foot_contacts": self._contacts[:, :-1] > 0,
        }

    def rewards(self) -> Terms:
        swing = np.sin(self._phase() - self._lifts_at)  # [envs, feet]  above 0 while a foot should be up
        swing = np.maximum(swing, 0) * self._walked
        off_its_path = (self._foot_z - self._ground) / self._lift - swing
        slide = np.hypot(self._foot_velocity[..., 0], self._foot_velocity[..., 1])
        jerk = np.square(self.action - self.previous_action) @ self._mean_range
        terms = {
            "velocity": np.exp(self._miss / (-0.4 * self._unit)),
            "turning": np.exp(self._turn_miss / -0.5),
            "stepping": np.exp(-4 * np.square(off_its_path)) @ self._mean_foot,
            "contact": (self._touches == (swing == 0)) @ self._mean_foot,
            "slip": (self._touches * slide) @ self._mean_foot / self._unit,
            "tilt": _squared(self._up[:, :2]),
            "bounce": np.square(self._velocity[:, 2] / self._unit) + 0.04 * self._unit**2 * _squared(self._gyro[:, :2]),
            "height": np.square((self._above_ground - self._height) / self._leg),
            "posture": np.square(self.positions - self.home_positions) @ self._mean_range,
            "jerk": np.where(self._walked[:, 0], jerk, 8 * jerk),  # or it shivers as it stands
            "effort": np.minimum(_squared(self.forces) / (self._torque**2 * len(self._mean_range)), 4),
            "bumps": self._contacts[:, -1] > self._contacts[:, :-1].sum(1),
        }
        weighted = self._weights * np.array([terms[name] for name in WEIGHTS])
        floor = np.maximum(0, -weighted.sum(0))  # so that falling never pays
        return dict(zip(WEIGHTS, weighted), floor=floor)

    def terminated(self) -> np.ndarray:
        """It leans by 60 degrees, or has sunk half way."""
        return self._has_fallen

    def succeeded(self) -> np.ndarray:
        return ~self._has_fallen & (self._errors < self.age[:, None] * self._tolerance).all(1)

    def describe(self) -> list[str]:
        model = self.sim.model
        feet = ", ".join(f"{name} at {phase:.2g}" for name, phase in zip(self._foot_names, self._gait))
        servos = ""
        if self.control == "position":
            servos = f", stiffness {_span(self.kp)}, damping {_span(self.kd)}, action_range {_span(self.action_range)}"
        return [
            f"Robot: base {self._base_name}, {model.body_subtreemass[self._base]:.3g} kg, {self._height:.2g} m high in "
            f"{self._source}{'; a floor was added' * self._adds_floor}",
            f"  feet, and when each lifts: {feet}",
            f"  leg_length {self._leg:.2g} m, period {self._period:g} s, lift {self._lift:.2g} m, speed "
            f"{self._speed:g} m/s, turn {self.turn:g} rad/s, tolerance {self._tolerance[0]:.2g} m/s and "
            f"{self._tolerance[1]:.2g} rad/s",
            f"  {model.nu} actuators under {self.control} control at rate {self.rate:g} Hz, "
            f"substeps {self._substeps}{servos}",
            *[TWO_FEET] * (len(self._legs) <= 2),
        ]


def _squared(vectors: np.ndarray) -> np.ndarray:
    return np.vecdot(vectors, vectors)


def _span(values: Any) -> str:
    return " to ".join(dict.fromkeys(f"{value:.3g}" for value in (np.min(values), np.max(values))))


def _add_floor(spec: Any) -> None:
    checks = {"builtin": mujoco.mjtBuiltin.mjBUILTIN_CHECKER, "rgb1": [0.78, 0.8, 0.82], "rgb2": [0.62, 0.66, 0.7]}
    spec.add_texture(name=f"{PREFIX}floor", type=mujoco.mjtTexture.mjTEXTURE_2D, width=64, height=64, **checks)
    material = spec.add_material(name=f"{PREFIX}floor", texuniform=True, texrepeat=[3, 3])
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = f"{PREFIX}floor"
    if not any(texture.type == mujoco.mjtTexture.mjTEXTURE_SKYBOX for texture in spec.textures):
        sky = {"builtin": mujoco.mjtBuiltin.mjBUILTIN_FLAT, "rgb1": [0.8, 0.86, 0.93], "rgb2": [0.8, 0.86, 0.93]}
        spec.add_texture(name=f"{PREFIX}sky", type=mujoco.mjtTexture.mjTEXTURE_SKYBOX, width=4, height=24, **sky)
    everything = 2**31 - 1
    plane = {"type": mujoco.mjtGeom.mjGEOM_PLANE, "size": [0, 0, 0.1], "rgba": [0.5, 0.5, 0.5, 1], "group": 0}
    spec.worldbody.add_geom(material=material.name, contype=everything, conaffinity=everything, condim=3, **plane)
    spec.worldbody.add_light(type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, dir=[0.2, 0.3, -1], diffuse=[0.6] * 3)
