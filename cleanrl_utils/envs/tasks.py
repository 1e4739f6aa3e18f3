"""Our own environments: continuous CartPole and Acrobot, and tasks for memory and sight. Importing registers them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, PendulumEnv

StepResult = tuple[Any, Any, bool, bool, dict[str, Any]]


def _strength(action: Any) -> float:
    return min(1.0, max(-1.0, np.asarray(action).item()))


class CartPoleContinuous(CartPoleEnv):
    """The action a pushes the cart to the right with 10 a newtons."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._sides, self._strengths = self.action_space, gym.spaces.Box(-1, 1, (1,))
        self.action_space: Any = self._strengths

    def step(self, action: Any) -> StepResult:
        self.force_mag = 10 * _strength(action)
        self.action_space = self._sides  # CartPole asserts that it holds the action
        result = super().step(1)
        self.action_space = self._strengths
        return result


class AcrobotContinuous(AcrobotEnv):
    """The action is the torque at the middle joint."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.action_space: Any = gym.spaces.Box(-1, 1, (1,))

    def step(self, action: Any) -> StepResult:
        self.AVAIL_TORQUE = [_strength(action)]  # a list of its own: the class's table is shared
        return super().step(0)


class _NoVelocity(gym.Env):
    visible: list[int]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        full: Any = self.observation_space
        self.observation_space = gym.spaces.Box(full.low[self.visible], full.high[self.visible])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        return obs[self.visible], info

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs[self.visible], reward, terminated, truncated, info


class CartPoleNoVel(_NoVelocity, CartPoleEnv):
    visible = [0, 2]  # the cart's position and the pole's angle


class PendulumNoVel(_NoVelocity, PendulumEnv):
    visible = [0, 1]  # the angle's cosine and sine


class CueRecall(gym.Env):
    """The first observation shows one of `cues` cues. `delay` steps later, naming it earns 1 and ends the episode.

    An observation has a slot for each cue and a last one that asks for the answer. Guessing earns 1 / cues.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}

    def __init__(self, delay: int = 8, cues: int = 2, render_mode: str | None = None) -> None:
        if not (isinstance(delay, int) and isinstance(cues, int) and delay >= 1 and 2 <= cues <= 20):
            raise ValueError("delay must be a whole number of 1 or more, and cues one from 2 to 20")
        self.delay, self.cues, self.render_mode = delay, cues, render_mode
        self.observation_space = gym.spaces.Box(0, 1, (cues + 1,), np.float32)
        self.action_space = gym.spaces.Discrete(cues)

    def _slots(self) -> np.ndarray:
        slots = np.zeros(self.cues + 1, np.float32)
        slots[self.cue], slots[-1] = self.time == 0, self.time == self.delay
        return slots

    def _picture(self, side: int) -> np.ndarray:
        """[side, side]: a bright vertical bar for each slot that is set."""
        row = self._slots()[np.arange(side) * (self.cues + 1) // side]
        return np.tile((255 * row).astype(np.uint8), (side, 1))

    def _observe(self) -> np.ndarray:
        return self._slots()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(self.cues)), 0
        return self._observe(), {}

    def step(self, action: Any) -> StepResult:
        asked, self.time = self.time == self.delay, self.time + 1
        correct = bool(asked and action == self.cue)
        return self._observe(), float(correct), asked, False, {"is_success": correct} if asked else {}

    def render(self) -> Any:
        return np.dstack([self._picture(96)] * 3) if self.render_mode else None


class PixelCueRecall(CueRecall):
    """The same task, seen as one grey frame of 48 x 48."""

    def __init__(self, delay: int = 8, cues: int = 2, render_mode: str | None = None) -> None:
        super().__init__(delay, cues, render_mode)
        self.observation_space = gym.spaces.Box(0, 255, (1, 48, 48), np.uint8)

    def _observe(self) -> np.ndarray:
        return self._picture(48)[None]


class CameraReach(gym.Env):
    """Steer a hand to a red disc on a table from -1 to 1. The camera shows the disc, and `hand` where the hand is.

    The camera does not show the hand. A step costs the distance that is left, and coming within REACH pays 1.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}
    SPEED, REACH, TARGET_RADIUS = 0.25, 0.15, 0.16

    def __init__(self, side: int = 48, render_mode: str | None = None) -> None:
        if not (isinstance(side, int) and side >= 16):
            raise ValueError("side must be a whole number of 16 or more")
        self.render_mode = render_mode
        camera = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.observation_space = gym.spaces.Dict(camera=camera, hand=gym.spaces.Box(-1, 1, (2,), np.float32))
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self._centres = (np.arange(side) + 0.5) * 2 / side - 1

    def _disc(self, centre: np.ndarray, radius: float) -> np.ndarray:
        return np.hypot(self._centres - centre[0], self._centres[:, None] - centre[1]) < radius

    def _distance(self) -> float:
        return float(np.hypot(*(self.target - self.hand)))

    def _observe(self) -> dict[str, np.ndarray]:
        return {"camera": self._picture.copy(), "hand": self.hand.astype(np.float32)}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hand = self.target = self.np_random.uniform(-0.8, 0.8, 2)
        while self._distance() < 0.5:
            self.hand = self.np_random.uniform(-1, 1, 2)
        self._picture = np.full((len(self._centres), len(self._centres), 3), 96, np.uint8)
        self._picture[self._disc(self.target, self.TARGET_RADIUS)] = 255, 32, 32
        return self._observe(), {}

    def step(self, action: Any) -> StepResult:
        self.hand = (self.hand + self.SPEED * np.asarray(action).clip(-1, 1)).clip(-1, 1)
        distance = self._distance()
        arrived = distance < self.REACH
        return self._observe(), arrived - distance, arrived, False, {"is_success": arrived}

    def render(self) -> Any:
        picture = self._picture.copy()
        picture[self._disc(self.hand, 0.1)] = 255
        return picture.repeat(4, 0).repeat(4, 1) if self.render_mode else None


def _register(env_id: str, entry_point: str, limit: int | None, threshold: float | None) -> None:
    if env_id not in gym.registry:
        gym.register(env_id, entry_point, max_episode_steps=limit, reward_threshold=threshold)


def _register_robot(env_id: str, name: str) -> None:
    if env_id not in gym.registry:
        gym.register(env_id, vector_entry_point=f"cleanrl_utils.robots.{name}")


def register_cartpole_v2() -> None:
    """CartPole with 10,000 steps. Only on request, because it changes what `gym.make("CartPole")` gives."""
    _register("CartPole-v2", "gymnasium.envs.classic_control.cartpole:CartPoleEnv", 10_000, 9_500)


_register("CartPoleContinuous-v0", f"{__name__}:CartPoleContinuous", 200, 195)
_register("CartPoleContinuous-v1", f"{__name__}:CartPoleContinuous", 500, 475)
_register("CartPoleContinuous-v2", f"{__name__}:CartPoleContinuous", 10_000, 9_500)
_register("AcrobotContinuous-v1", f"{__name__}:AcrobotContinuous", 500, -100)
_register("CartPoleNoVel-v1", f"{__name__}:CartPoleNoVel", 500, 475)
_register("PendulumNoVel-v1", f"{__name__}:PendulumNoVel", 200, None)
_register("CameraReach-v0", f"{__name__}:CameraReach", 12, None)
_register("CueRecall-v0", f"{__name__}:CueRecall", None, 0.95)
_register("PixelCueRecall-v0", f"{__name__}:PixelCueRecall", None, 0.95)
_register_robot("Walk-v0", "walk:Walk")
_register_robot("ArmReach-v0", "reach:Reach")
