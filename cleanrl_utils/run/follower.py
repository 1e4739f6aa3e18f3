"""`Run` for every process but the first, which alone logs, evaluates and saves."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium as gym

from cleanrl_utils.base.seeding import env_seeds, rank_seed, seed_everything
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.tally import Tally
from cleanrl_utils.envs.vector import Envs
from cleanrl_utils.hardware import ranks
from cleanrl_utils.run import stopping
from cleanrl_utils.run.joining import whole
from cleanrl_utils.run.team import team_for
from cleanrl_utils.store.checkpoint import Checkpoint


class Follower:
    def __init__(
        self,
        args: ScriptArgs,
        script: str | Path,
        envs: Envs,
        state: Mapping[str, Any],
        make_env: Callable[[Any], gym.Env],
        load_policy: Callable[[Checkpoint], Any],
        callback: stopping.Callback | None = None,
    ) -> None:
        self.args, self.envs, self.state, self.callback = whole(args), envs, state, callback
        self.final_step = self.args.num_iterations * self.args.batch_size
        self._tally = Tally(envs.action_space, args.log_info)
        self._team = team_for(envs, state, self._tally)

    def __enter__(self) -> Self:
        assert ranks.share is not None
        self.envs.keep_info(*self.args.log_info)
        self.envs.tally = self._tally
        self._team.meet()
        folder, self.global_step, self._last_iteration = self._team.start()
        self.folder = Path(folder)  # on the first process's machine
        seed_everything(rank_seed(self.args.seed, ranks.share.channel.place.rank, self.global_step))
        self._tally.restart()
        return self

    @property
    def env_seeds(self) -> list[int]:
        return list(ranks.own(env_seeds(self.args.seed, self.args.num_envs, step=self.global_step)))

    @property
    def iterations(self) -> range:
        return range(self.global_step // self.args.batch_size, self._last_iteration)

    def name_additions(self, **_applies: object) -> None:
        """The first process names them."""

    def end_iteration(self, metrics: Mapping[str, Any]) -> None:
        self._team.pool({tag: float(value) for tag, value in metrics.items()})
        self.global_step += self.args.batch_size
        if self._team.reason_to_stop(self.callback):
            raise stopping.Stop
        self._tally.restart()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if error is not None and not isinstance(error, stopping.Stop):
            self._team.leave(error)
            return False
        self.summary = self._team.finish()
        return True
