"""What every process of a run does around its training loop. The first does more: it logs, evaluates and saves."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch

from cleanrl_utils.base.errors import RunError
from cleanrl_utils.base.seeding import env_seeds, rank_seed, seed_everything
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.tally import Tally
from cleanrl_utils.envs.vector import Envs
from cleanrl_utils.hardware import ranks
from cleanrl_utils.run import env_state
from cleanrl_utils.run.joining import whole
from cleanrl_utils.run.outliers import Outliers
from cleanrl_utils.run.scores import oldest_age
from cleanrl_utils.run.team import Report, Team
from cleanrl_utils.store.checkpoint import Checkpoint

Callback = Callable[[dict[str, Any]], Any]
Summary = dict[str, Any]


class Stop(BaseException):
    """Leaves the training loop, for a run that is to end early as finished."""


class Member:
    """As it stands, this is the `Run` of every process but the first."""

    def __init__(
        self,
        args: ScriptArgs,
        script: str | Path,
        envs: Envs,
        state: Mapping[str, Any],
        make_env: Callable[[Any], gym.Env],
        load_policy: Callable[[Checkpoint], Any],
        callback: Callback | None = None,
    ) -> None:
        self._own_args = args  # this process's share, by which its hardware is chosen
        self.args, self.script, self.envs, self.state = whole(args), Path(script), envs, state
        self.make_env, self.load_policy, self.callback = make_env, load_policy, callback
        self.global_step = 0
        self.final_step = self.args.num_iterations * self.args.batch_size
        self._already_finished = False
        self._stop_reason = "total_timesteps"
        self._info_keys = (*args.log_info, *envs.charted)
        self._tally = Tally(envs.action_space, self._info_keys)
        self._outliers = Outliers(envs.observation_space, self.args.num_envs)

    def __enter__(self) -> Self:
        self._context = contextmanager(self._around_the_loop)()
        self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._context.__exit__(*error)

    def _around_the_loop(self) -> Iterator[None]:
        self._meet()
        folder, self.global_step, self._already_finished, env_states = self._start_together(None)
        env_state.restore(self.envs, env_states)
        self.folder = Path(folder)  # on the first process's machine
        seed_everything(rank_seed(self.args.seed, ranks.own_rank(), self.global_step))
        with suppress(Stop):
            self._begin_iteration()
            yield
        self._summary = ranks.from_first(None)

    def _meet(self) -> None:
        self.envs.keep_info(*self._info_keys)
        self.envs.tally = self._tally
        self.envs.on_step = self._outliers.add
        self._team = ranks.share and Team(self.envs, self.state, ranks.share)
        self._env_states = env_state.gathered(self.envs)

    def _start_together(self, start: Any) -> Any:
        """Take the first process's state, and return its `start`."""
        if self._team:
            self._team.share_state()
        return ranks.from_first(start)

    @property
    def summary(self) -> Summary:
        return self._summary

    @property
    def env_seeds(self) -> list[int]:
        """One seed for each environment. A resumed run gets new ones, so that it does not replay its first episodes."""
        return list(ranks.own(env_seeds(self.args.seed, self.args.num_envs, step=self.global_step)))

    @property
    def iterations(self) -> range:
        """The updates still to be made, counted from 0."""
        end = 0 if self._already_finished else self.args.num_iterations
        return range(self.global_step // self.args.batch_size, end)

    def name_additions(self, **applies: object) -> None:
        """The first process names them."""

    def end_iteration(self, metrics: Mapping[str, Any]) -> None:
        """Log an update's metrics under their TensorBoard tags, then stop, evaluate and save as it is time to."""
        values = {tag: float(value) for tag, value in metrics.items()}
        self._outliers.look()
        self._check_finite(values)
        self._env_states = env_state.gathered(self.envs)
        report = Report(values, [self._tally.moments()], self.envs.take_episodes(), oldest_age(self.envs))
        for_callback, rule = ranks.from_first(self._record(self._team.pool(report) if self._team else report))
        reason = "callback" if ranks.join(np.array([self._asks_to_stop(for_callback)])).any() else rule
        if self.global_step == self.final_step:
            return
        if reason:
            self._stop_reason = reason
            raise Stop
        self._between_iterations()
        self._begin_iteration()

    def _check_finite(self, values: dict[str, float]) -> None:
        # Explained variance is NaN by definition when all returns are equal.
        bad = [tag for tag, value in values.items() if not math.isfinite(value) and "explained_variance" not in tag]
        if not bad and not torch.nn.utils.get_total_norm(self.state["agent"].parameters()).isfinite():
            bad = ["the weights"]
        if bad:
            raise RunError(
                f"the loss became NaN or infinite after step {self.global_step:,} (in {', '.join(bad)}). "
                "Lower --learning-rate, and check the scale of the observations and rewards."
            )

    def _record(self, report: Report) -> Any:
        """Count an update. The first process returns the callback's metrics, and the stopping rule that holds."""
        self.global_step += self.args.batch_size

    def _asks_to_stop(self, metrics: dict[str, Any]) -> bool:
        """Only a truth value counts, so that a callback may end in `return file.write(...)`."""
        answer = None if self.callback is None else self.callback(metrics)
        return getattr(answer, "tolist", lambda: answer)() is True

    def _between_iterations(self) -> None:
        """The first process evaluates and saves."""

    def _begin_iteration(self) -> None:
        ranks.join(np.zeros(1))  # all wait here for the first, whose evaluation may outlast NCCL's time-out
        self.envs.set_progress(self.global_step / self.final_step)
        self._tally.restart()
        self._outliers.restart(self.global_step)
