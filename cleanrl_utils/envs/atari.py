"""Step Atari games with ale-py's native vector environment."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.config.checks import check_memory
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.registry import find_spec, is_atari
from cleanrl_utils.envs.vector import Envs, SingleEnv, Step
from cleanrl_utils.hardware.cores import thread_count

GAME_OPTIONS = ("full_action_space", "max_num_frames_per_episode")
SERVE_AGAIN_STEPS = 128


def stickiness(args: ScriptArgs) -> float:
    """The chance that the emulator repeats the last action: the flag if it is set, or else the id's own."""
    if not is_atari(args.env_id):
        raise UsageError(
            f"{args.env_id} is not an Atari game, such as PongNoFrameskip-v4 or ALE/Pong-v5. "
            "Use ppo.py for discrete actions, or ppo_continuous_action.py."
        )
    chosen = getattr(args, "repeat_action_probability", None)
    return find_spec(args.env_id).kwargs["repeat_action_probability"] if chosen is None else chosen


class AtariEnvs(Envs):
    """Whole games with their raw scores. `life_lost` tells the script where the last step cost a life.

    ale-py's own reward clipping hides the score, and its `episodic_life` restarts the game, so both stay off.
    """

    def __init__(self, args: ScriptArgs, num_envs: int, **preprocessing: Any) -> None:
        sticky = stickiness(args)
        from ale_py import ALEInterface, AtariVectorEnv, LoggerMode

        ALEInterface.setLoggerMode(LoggerMode.Error)
        if unknown := args.env_kwargs.keys() - GAME_OPTIONS:
            raise UsageError(f"--env-kwargs for Atari may set {' and '.join(GAME_OPTIONS)}, not {', '.join(unknown)}.")
        if args.wrappers or args.critic_only_keys:
            raise UsageError("Atari games are stepped natively, so --wrappers and --critic-only-keys cannot apply.")
        game = find_spec(args.env_id).kwargs | args.env_kwargs
        options: dict[str, Any] = {name: game[name] for name in GAME_OPTIONS} | {
            "repeat_action_probability": sticky,
            "reward_clipping": False,
            "autoreset_mode": gym.vector.AutoresetMode.SAME_STEP,
            "num_threads": min(num_envs, thread_count(args)),
        }
        if args.max_episode_steps:
            options["max_num_frames_per_episode"] = args.max_episode_steps * preprocessing["frameskip"]
        self.max_episode_steps = options["max_num_frames_per_episode"] // preprocessing["frameskip"]
        check_memory(args, preprocessing["stack_num"], preprocessing["img_height"] * preprocessing["img_width"])
        self._games = [AtariVectorEnv(game["game"], num_envs, **options, **preprocessing)]
        if args.render_mode:
            # The native environment cannot render. A twin with the same seed and actions plays the game in colour.
            screen: dict[str, Any] = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
            self._games.append(AtariVectorEnv(game["game"], num_envs, **options, **preprocessing | screen))
        self._fires_on_reset = preprocessing.get("use_fire_reset", True)
        self._serve: int | None = None  # the action that replaces the policy's after a lost life
        self._is_sticky, self._logged = sticky > 0, args.log_info
        super().__init__(num_envs, self._games[0].single_observation_space, self._games[0].single_action_space)

    def _reset(self, seeds: Sequence[int]) -> np.ndarray:
        results = [games.reset(seed=np.array(seeds)) for games in self._games]
        self._screens = results[-1][0]
        obs, self.info = results[0]
        self.life_lost = np.zeros(self.num_envs, bool)
        self._since_serve = np.zeros(self.num_envs)  # steps of this life, or inf once it has scored
        return obs

    def _step(self, actions: np.ndarray) -> Step:
        if self._serve is not None:
            # Sticky actions can swallow a FIRE, so it is pressed again until the game shows that it is under way.
            again = self._is_sticky & (self._since_serve == SERVE_AGAIN_STEPS)
            self._since_serve = np.where(self.life_lost | again, 0, self._since_serve + 1)
            actions = np.where(self.life_lost | again, self._serve, actions)
        results = [games.step(np.ascontiguousarray(actions, np.int64)) for games in self._games]
        self._screens = results[-1][0]
        obs, reward, terminated, truncated, info = results[0]
        self.life_lost = (info["lives"] < self.info["lives"]) & ~(terminated | truncated)
        self._since_serve[reward != 0] = np.inf
        self.info = {key: np.full(self.num_envs, np.nan) for key in self.info_keys} | info
        return Step(obs, reward.astype(np.float64), terminated, truncated, info.get("final_obs", obs))

    def check_same_task(self, make_env: Callable[[], gym.Env]) -> None:
        with closing(make_env()) as env:
            if not isinstance(env, SingleEnv):
                raise UsageError(
                    "a wrapper added in make_env would change evaluation only, since Atari games are trained on "
                    "natively. Change make_games or collect_rollout instead."
                )

    def single(self) -> gym.Env:
        """FIRE is pressed after a lost life. A sampled policy does that by chance; a deterministic one may never."""
        names = [action.name for action in self._games[0].ale.get_action_set()]
        if self._fires_on_reset and "FIRE" in names:
            self._serve = names.index("FIRE")
        env = SingleEnv(self, self._logged, (lambda: self._screens[0, -1]) if self._games[1:] else None)
        env.metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # 60 frames a second, 4 to a step
        return env

    def close(self) -> None:
        for games in self._games:
            games.close()
        self._games = []
