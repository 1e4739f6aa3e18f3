"""`Robot`: a task on a MuJoCo model, with all its simulations stepped at once on C threads."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.vector.utils import batch_space
from mujoco.batch import Batch, SimulationError

from cleanrl_utils.base.errors import RunError, UsageError, warn
from cleanrl_utils.config.rules import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from cleanrl_utils.hardware.opengl import report_mujoco_warnings
from cleanrl_utils.robots import models
from cleanrl_utils.robots.arguments import Amount, Factor, ForEach, HasArguments
from cleanrl_utils.robots.camera import Camera
from cleanrl_utils.robots.disturbances import Delay, Physics, Pushes, Streams

Terms = Mapping[str, Any]  # an array with a row for each simulation, under each name
BLOWN_UP = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)


class Robot(HasArguments, gym.vector.VectorEnv):
    """A subclass writes `observe` and `rewards`, and any other of the task's methods, in NumPy over the batch.

    Those read `sim`, the `mujoco.batch.Batch`. An attribute with an annotation is an argument.
    """

    model: str  # the path of an MJCF file, or the XML itself
    keyframe: str | None = None  # the pose that episodes start from; by default the first keyframe, or the model's own
    max_episode_steps: PositiveInt = 1000  # the time limit
    rate: PositiveFloat | None = None  # actions a second; by default 50
    substeps: PositiveInt | None = None  # physics steps for each action; by default as the model's time step needs
    control: Literal["position", "torque", "native"] = "position"  # what an action is; native is the model's ctrl
    action_range: ForEach = None  # how far a target may lie from the first pose; by default the joint's whole range
    stiffness: ForEach = None  # of the position servos; by default the model's, or for a motor by its torque limit
    damping: ForEach = None  # of those servos; by default the model's, or for a motor by its inertia
    friction: Factor = 1.0  # factor on all sliding friction, or a range to draw it from for each episode
    mass: Factor = 1.0  # the same for the mass of each body
    gains: Factor = 1.0  # the same for the strength of each actuator
    delay: Amount = 0.0  # seconds by which actions are late, or a range
    push: NonNegativeFloat = 0.0  # a push changes the velocity by up to this many m/s, along x and along y
    push_interval: PositiveFloat = 5.0  # mean seconds between pushes
    noise: NonNegativeFloat = 1.0  # factor on the class's `sensor_noise`
    lagged: bool = False  # read all but qpos and qvel as they were one substep ago, which is up to a quarter faster
    max_velocity: PositiveFloat = 1000.0  # a simulation with a joint faster than this has diverged
    num_envs: PositiveInt = 1  # set by --num-envs
    num_threads: NonNegativeInt = 0  # set by --num-threads; 0 is all cores
    render_mode: Literal["rgb_array"] | None = None  # set for a video

    sensor_noise: ClassVar[dict[str, float]] = {}  # half the width of the uniform noise on entries of the observation
    units: ClassVar[dict[str, str]] = {}  # of those entries, in words, for an exported policy

    # The task

    def edit(self, spec: Any) -> None:
        """Change the `mujoco.MjSpec` before it is compiled."""

    def first_pose(self, model: Any) -> np.ndarray:
        """The qpos that becomes `home`."""
        if self.keyframe is not None:
            return model.key_qpos[models.find(model, "key", self.keyframe, model.nkey)].copy()
        return model.key_qpos[0].copy() if model.nkey else models.within_limits(model, model.qpos0)

    def setup(self) -> None:
        """Make the task's own arrays, once `sim` is there."""

    def start(self, ids: np.ndarray) -> None:
        """Begin an episode in these simulations, which are at `home`. Draw what varies from `np_random`."""

    def advance(self) -> None:
        """Update the task's own arrays after a step, before its rewards."""

    def observe(self) -> Terms:
        """What the policy sees, in this order."""
        raise UsageError(f"{type(self).__name__} has no observe(). Let it return a dict of arrays.")

    def observe_for_critic(self) -> Terms:
        """What only the critic sees, since a real robot could not measure it."""
        return {}

    def rewards(self) -> Terms:
        """The terms that add up to the reward. Each gets a chart."""
        raise UsageError(f"{type(self).__name__} has no rewards(). Let it return a dict of arrays.")

    def terminated(self) -> Any:
        """Where the episode ends before its time limit."""
        return False

    def succeeded(self) -> Any:
        """Where the episode is a success if it ends now, or None for a task without that notion."""
        return None

    def describe(self) -> list[str]:
        """Lines to print as a run starts."""
        return []

    # Curricula

    def set_progress(self, share: float) -> None:
        self.progress = share

    def state_dict(self) -> dict[str, Any]:
        return {"divergences": self.divergences}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.divergences = state.get("divergences", 0)

    # Building

    def __post_init__(self) -> None:
        self._check_arguments()
        report_mujoco_warnings()
        self.edit(spec := models.read_model(self.model))
        if not (model := models.compiled(spec)).nu:
            raise UsageError("the model has no actuators, so a policy has nothing to command. Add an <actuator>.")
        self.dt = 1 / (self.rate or 50)
        self._substeps = self.substeps or math.ceil(self.dt / model.opt.timestep - 1e-6)
        model.opt.timestep = self.dt / self._substeps
        self.home = self.first_pose(model)
        interface = self._fit_actuators(model)
        mujoco.mj_setConst(model, mujoco.MjData(model))
        is_persistent = not self.lagged or bool(model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP))
        self.sim = sim = Batch(model, self.num_envs, min(self.num_threads, self.num_envs), is_persistent)
        self._stage = mujoco.mjtStage.mjSTAGE_NONE if self.lagged else mujoco.mjtStage.mjSTAGE_VEL
        self._ctrl, self._qvel = sim.ctrl, sim.qvel  # each look-up would make the view again
        self.positions, self.velocities, self.forces = sim.actuator_length, sim.actuator_velocity, sim.actuator_force
        self.action, self.previous_action = np.zeros((2, self.num_envs, model.nu))
        self.age = np.zeros(self.num_envs, int)  # steps since each episode began
        self.progress, self.divergences, self._troubled_steps = 1.0, 0, 0
        self._physics = Physics(sim, self.friction, self.mass, self.gains)
        self._delay = Delay(self.delay, self.dt, self.action.shape)
        self._pushes = Pushes(sim, self.dt, self.push_interval)
        self._has_ended = np.zeros(self.num_envs, bool)
        self._camera: Camera | None = None
        self.setup()
        seen, hidden = self._make_spaces()
        self.metadata = {
            "autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP,
            "render_modes": ["rgb_array"],
            "render_fps": 1 / self.dt,
            "reset_mask": True,
            "seed_list": True,
            "reports_divergence": True,
            "critic_only_keys": hidden,
            "log_info": ["rewards", "divergences"],
            "start_lines": self.describe(),
            "interface": interface | {"units": {name: self.units[name] for name in seen if name in self.units}},
        }

    def _fit_actuators(self, model: Any) -> dict[str, Any]:
        """Set the action's bounds and its value at rest. Returns what a real robot's controller must know."""
        names = [models.label(model, "actuator", index) for index in range(model.nactuator)]
        interface: dict[str, Any] = {"rate_hz": 1 / self.dt, "actuators": names}
        drives = None if self.control == "native" else models.Drives(model)
        self.home_positions = models.posed(model, self.home).actuator_length.copy()
        if drives is None:
            bounds, resting, missing = models.native_bounds(model), 0.0, "a ctrlrange"
            interface["action"] = "the model's ctrl"
        elif self.control == "torque":
            drives.make_motors()
            bounds, resting, missing = drives.torques, 0.0, "a forcerange"
            interface["action"] = "torques in N m, or N for a slide"
        else:
            self.kp, self.kd = drives.make_servos(self.stiffness, self.damping)
            given = np.inf if self.action_range is None else self.action_range
            reach = models.for_each_actuator(given, model, "action_range")
            bounds = models.bounds_around(self.home_positions, reach, drives.targets)
            resting, missing = self.home_positions, "a range on its joint, or give action_range"
            interface["action"] = "target positions in rad, or m for a slide"
            interface |= {"stiffness": self.kp.round(4).tolist(), "damping": self.kd.round(4).tolist()}
        for index in np.flatnonzero(~np.isfinite(bounds).all(1))[:1]:
            raise UsageError(f"the action for {names[min(index, len(names) - 1)]} has no bounds. Give it {missing}.")
        self._low, self._high = bounds.T
        self._resting = np.clip(resting, self._low, self._high)
        self.single_action_space = gym.spaces.Box(np.float32(self._low), np.float32(self._high))
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        return interface

    def _make_spaces(self) -> tuple[list[str], list[str]]:
        """From a first look at the task. Returns the names of the actor's entries, and of the critic's own."""
        self._begin(np.arange(self.num_envs))
        for method in (self.observe, self.observe_for_critic, self.advance, self.rewards, self.terminated):
            method()
        self.succeeded()
        self.sim.forward()  # the fields that those calls have asked for hold zeros until now
        seen, hidden = (
            self._rows("observe", self.observe()),
            self._rows("observe_for_critic", self.observe_for_critic()),
        )
        self._rows("rewards", self.rewards(), is_one_number=True)
        if both := seen.keys() & hidden.keys():
            raise UsageError(f"observe() and observe_for_critic() both give {min(both)}. Rename one.")
        if unknown := self.sensor_noise.keys() - seen.keys():
            raise UsageError(f"sensor_noise names {min(unknown)}, and observe() gives only {', '.join(seen)}.")
        boxes = [(name, gym.spaces.Box(-np.inf, np.inf, rows.shape[1:])) for name, rows in (seen | hidden).items()]
        self.single_observation_space = gym.spaces.Dict(boxes)  # from pairs, which Gymnasium does not sort
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        ends = Pushes.WIDTH + np.cumsum([0, *(seen[name][0].size for name in self.sensor_noise)])
        self._noise_columns = {name: slice(*ends[index : index + 2]) for index, name in enumerate(self.sensor_noise)}
        self._stream_width = int(ends[-1])
        self._streams = Streams(self.np_random.spawn(self.num_envs), self._stream_width)
        return list(seen), list(hidden)

    def _rows(self, method: str, terms: Terms, is_one_number: bool = False) -> dict[str, np.ndarray]:
        """Copies, so that the next step leaves them alone."""
        where = f"{type(self).__name__}.{method}()"
        if not isinstance(terms, Mapping) or not (terms or method == "observe_for_critic"):
            raise UsageError(f"{where} must return a dict with an array under each name, and gave {terms!r:.80}.")
        rows = {}
        for name, value in terms.items():
            value = np.array(value, np.float64 if is_one_number else np.float32)
            if is_one_number and value.ndim == 0:
                value = np.full(self.num_envs, value)
            if value.shape[:1] != (self.num_envs,) or (is_one_number and value.size != self.num_envs):
                wanted = "one number" if is_one_number else "a row"
                raise UsageError(
                    f"{where} gives {name} the shape {value.shape}. It needs {wanted} for each of the "
                    f"{self.num_envs} simulations."
                )
            rows[name] = value.ravel() if is_one_number else value[:, None] if value.ndim == 1 else value
        return rows

    # Episodes

    def _begin(self, ids: np.ndarray) -> None:
        sim, model = self.sim, self.sim.model
        sim.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE)
        sim.qpos[ids] = self.home
        sim.ctrl[ids] = self.action[ids] = self.previous_action[ids] = self._resting
        if self.control != "native":  # a filter starts where its control is
            sim.act[ids] = self._resting[model.actuator_actadr >= 0]
        self.age[ids], self._has_ended[ids] = 0, False
        self._physics.draw(ids, self.np_random)
        self._delay.draw(ids, self.np_random, self._resting)
        self.start(ids)
        sim.set_const(ids)
        sim.forward(ids)

    def _observation(self) -> dict[str, np.ndarray]:
        obs = self._rows("observe", self.observe()) | self._rows("observe_for_critic", self.observe_for_critic())
        for name, columns in self._noise_columns.items():
            obs[name] += self.noise * self.sensor_noise[name] * self._streams.now[:, columns].reshape(obs[name].shape)
        return obs

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Simulation i gets seed + i, or its own from a list. That alone decides its first episode."""
        ids = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if seed is None:
            self._begin(ids)
        else:
            seeds = range(seed, seed + self.num_envs) if isinstance(seed, int | np.integer) else seed
            generators = [np.random.default_rng(each) for each in seeds]
            self._streams = Streams([generator.spawn(1)[0] for generator in generators], self._stream_width)
            for index in ids:
                self.np_random = generators[index]
                self._begin(np.array([index]))
        return self._observation(), {}

    def step(self, actions: Any) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self.previous_action, self.action = self.action, np.clip(actions, self._low, self._high)
        self._streams.advance()
        self._ctrl[:] = self._delay.arriving(self.action)
        if self.push:
            self._pushes.apply(self.push, self._streams.now[:, : Pushes.WIDTH])
        diverged = self._simulate()
        self.age += 1
        self.advance()
        terms = self._rows("rewards", self.rewards(), is_one_number=True)
        is_real = ~(diverged | self._has_ended)
        terminated = np.logical_and(self.terminated(), is_real)
        truncated = ((self.age >= self.max_episode_steps) | diverged) & ~terminated & ~self._has_ended
        info = {"rewards": terms, "divergences": np.full(self.num_envs, self.divergences), "diverged": diverged}
        if (success := self.succeeded()) is not None:
            info["is_success"] = np.logical_and(success, is_real)
        if self._has_ended.any():  # the caller has left it to this step
            self._begin(np.flatnonzero(self._has_ended))
        self._has_ended = terminated | truncated
        return self._observation(), np.where(is_real, sum(terms.values()), 0.0), terminated, truncated, info

    def _simulate(self) -> np.ndarray:
        """Step, and return which simulations diverged. Those are put back where they were."""
        sim, before = self.sim, self.sim.state.copy()
        try:
            sim.step(nstep=self._substeps, stage=self._stage)
            failed: Any = False
        except SimulationError:
            failed = sim.status != 0
        diverged = failed | sim.warning[:, BLOWN_UP, 1].any(1) | ~(np.abs(self._qvel) <= self.max_velocity).all(1)
        if len(ids := np.flatnonzero(diverged)):
            sim.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE)
            sim.state[ids] = before[ids]
            sim.forward(ids)
            self._count_divergences(len(ids))
        else:
            self._troubled_steps = 0
        return diverged

    def _count_divergences(self, count: int) -> None:
        fix = "Raise the argument substeps, or lower stiffness."
        if not self.divergences:
            warn(f"A simulation diverged, and its episode was cut. info/divergences counts these. {fix}")
        self.divergences += count
        self._troubled_steps = self._troubled_steps + 1 if 2 * count > self.num_envs else 0
        if self._troubled_steps >= 3:
            raise RunError(f"most simulations diverge at every step, so there is nothing to learn from. {fix}")

    # Looking

    def simulation(self, index: int) -> tuple[Any, Any]:
        """One simulation as an MjModel and an MjData, which the next call overwrites."""
        if not hasattr(self, "_shown"):
            self._shown = copy.copy(self.sim.model), mujoco.MjData(self.sim.model)
        model, data = self.sim.get_model(index, self._shown[0]), self.sim.get_data(index, self._shown[1])
        mujoco.mj_forward(model, data)
        return model, data

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        self._camera = self._camera or Camera(self.sim.model, self.home)
        return tuple(self._camera.picture(*self.simulation(index)) for index in range(self.num_envs))

    def close_extras(self, **_: Any) -> None:
        if self._camera:
            self._camera.close()
