"""What makes a simulated robot less than ideal: other physics in each episode, late actions, pushes and noise."""

import math
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

BLOCK = 32  # steps for which random numbers are drawn at once
SCALED: dict[str, dict[str, Any]] = {  # the model's fields, and the columns of each; None for a field with one
    "friction": {"geom_friction": slice(1), "pair_friction": slice(2)},
    "mass": {"body_mass": None, "body_inertia": slice(3)},
    "gains": {"actuator_gainprm": slice(1), "actuator_biasprm": slice(3)},
}


class Physics:
    """Scales the model's friction, masses and gains in each simulation. One that stays at 1 costs nothing."""

    def __init__(self, sim: Any, friction: Any, mass: Any, gains: Any) -> None:
        self._sim, model = sim, sim.model
        self._ranges = {"friction": friction, "mass": mass, "gains": gains}
        # A contact may take its friction from either geom, so all get one factor.
        self._counts = {"friction": 1, "mass": model.nbody, "gains": model.nactuator}

    def draw(self, ids: np.ndarray, random: np.random.Generator) -> None:
        for name, spread in self._ranges.items():
            if spread == 1:
                continue
            factors = drawn(random, spread, (len(ids), self._counts[name]))
            for field, columns in SCALED[name].items():
                if (given := getattr(self._sim.model, field)).size:
                    rows = self._sim.expand(field)
                    rows[..., columns][ids] = given[..., columns] * factors[..., None]


def drawn(random: np.random.Generator, spread: Any, shape: Any) -> np.ndarray:
    """From a range, or else the one number that was given."""
    return random.uniform(np.min(spread), np.max(spread), shape)


class Delay:
    """An action that arrives part of the way through a step is blended with the one before it."""

    def __init__(self, seconds: Any, dt: float, shape: tuple[int, ...]) -> None:
        self._range = np.divide(seconds, dt)
        self._sent = np.zeros((math.ceil(np.max(self._range)) + 1, *shape))  # the newest first
        self._shares = np.zeros(self._sent.shape[:2])
        self.steps = np.zeros(shape[0])

    def draw(self, ids: np.ndarray, random: np.random.Generator, resting: np.ndarray) -> None:
        self.steps[ids] = drawn(random, self._range, len(ids))
        self._shares[:, ids] = np.maximum(0, 1 - np.abs(np.arange(len(self._sent))[:, None] - self.steps[ids]))
        self._sent[:, ids] = resting

    def arriving(self, actions: np.ndarray) -> np.ndarray:
        self._sent[1:], self._sent[0] = self._sent[:-1], actions
        return np.einsum("te,tea->ea", self._shares, self._sent)


class Streams:
    """Numbers from -1 to 1 for each step. Each simulation has its own generator, so its batch makes no difference."""

    def __init__(self, generators: Sequence[np.random.Generator], width: int) -> None:
        self._generators = generators
        self._block = np.empty((len(generators), BLOCK, width), np.float32)
        self._step = -1
        self.advance()

    def advance(self) -> None:
        self._step = (self._step + 1) % BLOCK
        if self._step == 0:
            for generator, rows in zip(self._generators, self._block):
                generator.random(dtype=np.float32, out=rows)
        self.now = 2 * self._block[:, self._step] - 1  # [envs, width]


class Pushes:
    """A level force for one step, on the robot's floating base or else on the last link that it drives."""

    WIDTH = 3  # random numbers that a step needs

    def __init__(self, sim: Any, dt: float, interval: float) -> None:
        model, data = sim.model, mujoco.MjData(sim.model)
        mujoco.mj_fwdPosition(model, data)
        body = model.dof_bodyid[data.moment_colind[: data.moment_rownnz.sum()].max(initial=0)]
        root = model.body_rootid[body]
        body = root if model.body_dofnum[root] == 6 else body
        self._force = sim.xfrc_applied[:, body, :2]
        self._newtons = model.body_subtreemass[body] / dt  # that change its velocity by 1 m/s
        self._chance = dt / interval

    def apply(self, speed: float, numbers: np.ndarray) -> None:
        is_pushed = np.abs(numbers[:, :1]) < self._chance
        self._force[:] = is_pushed * numbers[:, 1:] * (speed * self._newtons)
