"""What every process of a run does around its training loop. The first does more: it logs, evaluates and saves."""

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
from cleanrl_utils.run.outliers import Outliers
from cleanrl_utils.run.team import Alone, Team
from cleanrl_utils.store.checkpoint import Checkpoint


class Member:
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
        self._own_args = args  # this process's share, by which its hardware is chosen
        self.args, self.script, self.envs, self.state = whole(args), Path(script), envs, state
        self.make_env, self.load_policy, self.callback = make_env, load_policy, callback
        self.global_step = 0
        self.final_step = self.args.num_iterations * self.args.batch_size
        self._already_finished = False
        self._tally = Tally(envs.action_space, args.log_info)
        self._outliers = Outliers(envs.observation_space, self.args.num_envs)
        self._team = (
            Alone(envs, state, self._tally) if ranks.share is None else Team(envs, state, self._tally, ranks.share)
        )

    @property
    def env_seeds(self) -> list[int]:
        """One seed for each environment. A resumed run gets new ones, so that it does not replay its first episodes."""
        return list(ranks.own(env_seeds(self.args.seed, self.args.num_envs, step=self.global_step)))

    @property
    def iterations(self) -> range:
        """The updates still to be made, counted from 0."""
        end = 0 if self._already_finished else self.args.num_iterations
        return range(self.global_step // self.args.batch_size, end)

    def _watch_envs(self) -> None:
        self.envs.keep_info(*self.args.log_info)
        self.envs.tally = self._tally
        self.envs.on_step = self._outliers.add

    def _begin_iteration(self) -> None:
        self._team.wait_for_first()
        self._tally.restart()
        self._outliers.restart(self.global_step)


class Follower(Member):
    """`Run` for every process but the first."""

    def __enter__(self) -> Self:
        assert ranks.share is not None
        self._watch_envs()
        self._team.meet()
        self._team.share_state()
        folder, self.global_step, self._already_finished = self._team.from_first()
        self.folder = Path(folder)  # on the first process's machine
        seed_everything(rank_seed(self.args.seed, ranks.share.channel.place.rank, self.global_step))
        self._begin_iteration()
        return self

    def name_additions(self, **_applies: object) -> None:
        """The first process names them."""

    def end_iteration(self, metrics: Mapping[str, Any]) -> None:
        self._outliers.look()
        self._team.pool({tag: float(value) for tag, value in metrics.items()})
        self.global_step += self.args.batch_size
        for_callback, rule = self._team.from_first()
        must_stop = self._team.asks_to_stop(self.callback, for_callback) or rule
        if self.global_step == self.final_step:
            return
        if must_stop:
            raise stopping.Stop
        self._begin_iteration()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if error is not None and not isinstance(error, stopping.Stop):
            return False
        self.summary = self._team.from_first()
        return True
