"""What the processes of one run tell each other as it starts, after each update, and as it ends."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from cleanrl_utils.base.errors import RunError, UsageError, first_line, warn
from cleanrl_utils.base.moments import Moments, pooled
from cleanrl_utils.envs.tally import Tally
from cleanrl_utils.envs.vector import Envs, Episode
from cleanrl_utils.hardware import ranks
from cleanrl_utils.run import stopping
from cleanrl_utils.spaces.encoded import describe_space
from cleanrl_utils.store.checkpoint import map_tensors

POOLED = "normalizer"  # a part of the state whose name ends so learns in each process alone, and is pooled afterwards


class Alone:
    """The team of a run in one process."""

    size = 1

    def __init__(self, envs: Envs, state: Mapping[str, Any], tally: Tally) -> None:
        self._envs, self._state, self._tally = envs, state, tally

    def meet(self) -> str:
        """Check that the processes can work together, and return what to say of them."""
        return ""

    def start(self, news: Any = None) -> Any:
        """Give every process the first one's state and `news`."""
        return news

    def pool(self, values: dict[str, float]) -> tuple[dict[str, float], list[Episode]]:
        """After an update: the whole run's charts and episodes. The states are equal from here on."""
        return self._tally.charts() | values, self._envs.take_episodes()

    def reason_to_stop(
        self, callback: stopping.Callback | None, metrics: dict[str, Any] | None = None, rule: str | None = None
    ) -> str | None:
        """The first process gives the metrics and the rule that holds. The callback of any may end the run."""
        assert metrics is not None
        return "callback" if stopping.asks_to_stop(callback, metrics) else rule

    def finish(self, summary: Any = None) -> Any:
        """The others wait for the first process's summary."""
        return summary

    def leave(self, error: BaseException) -> BaseException:
        """Tell the others, and return the error that is the cause."""
        return error


class Team(Alone):
    def __init__(self, envs: Envs, state: Mapping[str, Any], tally: Tally, share: ranks.Share) -> None:
        super().__init__(envs, state, tally)
        self._share, self._channel, self._place = share, share.channel, share.channel.place
        self.size = self._place.count
        self._has_warned = False

    def meet(self) -> str:
        spaces = [describe_space(space) for space in (self._envs.observation_space, self._envs.action_space)]
        checksums = self._channel.gather(_checksum(spaces))
        if odd := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
            raise UsageError(
                f"the environment has other spaces in {self._place.name_of(odd[0])} than in the first. "
                "Give every machine the same version of it."
            )
        carrier = self._channel.use_device(next(self._state["agent"].parameters()).device)
        sizes = sorted({len(self._share.envs_of(rank)) for rank in range(self.size)})
        return f"{self.size} processes with {' or '.join(map(str, sizes))} of the environments each, over {carrier}"

    def start(self, news: Any = None) -> Any:
        self._copy_first(list(self._state))
        self._before = self._normalizers()
        return self._channel.from_first(news)

    def _copy_first(self, names: list[str]) -> None:
        is_first = self._place.rank == 0
        states = {name: self._state[name].state_dict() for name in names if is_first}
        states = self._channel.from_first(map_tensors(states, torch.Tensor.cpu))
        for name in [] if is_first else names:
            try:
                self._state[name].load_state_dict(states[name])
            except (KeyError, ValueError, RuntimeError) as error:
                raise RunError(f"its {name} is not built as the first process's is ({first_line(error)}).") from None

    def _normalizers(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self._state.items() if name.endswith(POOLED)}
        return map_tensors(states, torch.clone)

    def pool(self, values: dict[str, float]) -> tuple[dict[str, float], list[Episode]]:
        others = {name: part for name, part in self._state.items() if name not in self._before and name != "optimizer"}
        reports = self._channel.gather(
            {
                "values": values,
                "tally": self._tally.moments(),
                "episodes": self._episodes_as_rows(),
                "normalizers": self._normalizers(),
                "checksums": {name: _checksum(part.state_dict()) for name, part in others.items()},
            }
        )
        for name, before in self._before.items():
            self._state[name].load_state_dict(_pooled(before, [report["normalizers"][name] for report in reports]))
        self._keep_equal([report["checksums"] for report in reports])
        self._before = self._normalizers()
        charts = self._tally.charts([report["tally"] for report in reports])
        rows = sorted(torch.cat([report["episodes"] for report in reports]).tolist())
        episodes = [Episode(int(at), total, int(size), None if np.isnan(won) else won) for at, total, size, won in rows]
        return charts | self._means([report["values"] for report in reports]), episodes

    def _episodes_as_rows(self) -> torch.Tensor:
        """Each at the step that it would have in one process with all the environments."""
        rows, own = [], self._share.envs
        for episode in self._envs.take_episodes():
            time, index = divmod(episode.step - 1, len(own))
            success = np.nan if episode.success is None else episode.success
            rows.append([time * self._share.num_envs + own[index] + 1, episode.total_reward, episode.length, success])
        return torch.tensor(rows, dtype=torch.float64).view(-1, 4)

    def _means(self, reports: list[dict[str, float]]) -> dict[str, float]:
        sizes = [len(self._share.envs_of(rank)) for rank in range(self.size)]
        means = {}
        for tag in dict.fromkeys(tag for report in reports for tag in report):
            given = [(size, report[tag]) for size, report in zip(sizes, reports) if tag in report]
            means[tag] = sum(size * value for size, value in given) / sum(size for size, _ in given)
        return means

    def _keep_equal(self, checksums: list[dict[str, int]]) -> None:
        first = checksums[0]
        if apart := [name for name, checksum in first.items() if any(other[name] != checksum for other in checksums)]:
            self._copy_first(apart)
            if self._place.rank == 0 and not self._has_warned:
                self._has_warned = True
                warn(
                    f"After an update the processes differ in their {' and '.join(apart)}, so the first one's is "
                    "copied to the others. Unlike hardware does that by its rounding. On like hardware, the script "
                    "learns something from one process's data alone: pass that through ranks.join."
                )

    def reason_to_stop(
        self, callback: stopping.Callback | None, metrics: dict[str, Any] | None = None, rule: str | None = None
    ) -> str | None:
        metrics, rule = self._channel.from_first([metrics, rule])
        assert metrics is not None
        answers = self._channel.exchange(bytes([stopping.asks_to_stop(callback, metrics)]))
        return "callback" if any(answer[0] for answer in answers) else rule

    def finish(self, summary: Any = None) -> Any:
        if self._place.rank:
            return self._channel.from_first(None)
        with suppress(RunError):  # the run is finished and saved, whoever has left since
            self._channel.from_first(summary)
        return summary

    def leave(self, error: BaseException) -> BaseException:
        return self._channel.leave(error)


def team_for(envs: Envs, state: Mapping[str, Any], tally: Tally) -> Alone:
    return Alone(envs, state, tally) if ranks.share is None else Team(envs, state, tally, ranks.share)


def _pooled(before: Any, states: list[Any]) -> Any:
    """Each process has added its own rows to the same running moments. Count the rows from before only once."""
    if not isinstance(before, dict):
        return states[0]
    merged = {key: _pooled(before[key], [state[key] for state in states]) for key in before}
    if {"count", "mean", "var"} <= before.keys() and any(state["count"] != before["count"] for state in states):
        parts = [_moments(state, 1) for state in states] + [_moments(before, 1 - len(states))]
        count, mean, variance = pooled(parts)
        merged |= {"count": count, "mean": torch.tensor(mean), "var": torch.tensor(variance)}
    return merged


def _moments(state: Mapping[str, Any], times: int) -> Moments:
    return times * state["count"], state["mean"].numpy(force=True), state["var"].numpy(force=True)


def _checksum(value: Any) -> int:
    checksum = 0
    for data in _leaves(value):
        checksum = zlib.crc32(data, checksum)
    return checksum


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value.detach().flatten().contiguous().view(torch.uint8).numpy(force=True)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield repr(value).encode()
