"""What the processes of one run tell each other as it starts, and after each update."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from cleanrl_utils.base.errors import RunError, UsageError, first_line
from cleanrl_utils.base.moments import Moments, pooled
from cleanrl_utils.envs.tally import Tally
from cleanrl_utils.envs.vector import Envs, Episode
from cleanrl_utils.hardware import ranks
from cleanrl_utils.run import stopping
from cleanrl_utils.run.scores import oldest_age
from cleanrl_utils.spaces.encoded import build_space, describe_space, outline
from cleanrl_utils.store.checkpoint import map_tensors

POOLED = "normalizer"  # a part or a submodule whose name ends so learns in each process alone, and is pooled afterwards


class Report(NamedTuple):
    """Of one iteration of the whole run."""

    values: dict[str, float]
    episodes: list[Episode]
    oldest_age: int  # of the episodes under way


class Alone:
    """The team of a run in one process."""

    size = 1

    def __init__(self, envs: Envs, state: Mapping[str, Any], tally: Tally) -> None:
        self._envs, self._state, self._tally = envs, state, tally

    def meet(self) -> str:
        """Check that the processes can work together, and return what to say of them."""
        return ""

    def share_state(self) -> None:
        """Give every process the first one's."""

    def from_first(self, value: Any = None) -> Any:
        return value

    def wait_for_first(self) -> None:
        pass

    def pool(self, values: dict[str, float]) -> Report:
        """After an update. The normalisers are equal from here on."""
        return Report(self._tally.charts() | values, self._envs.take_episodes(), oldest_age(self._envs))

    def asks_to_stop(self, callback: stopping.Callback | None, metrics: dict[str, Any]) -> bool:
        """Whether the callback of any process does."""
        return stopping.asks_to_stop(callback, metrics)


class Team(Alone):
    def __init__(self, envs: Envs, state: Mapping[str, Any], tally: Tally, share: ranks.Share) -> None:
        super().__init__(envs, state, tally)
        self._share, self._channel, self._place = share, share.channel, share.channel.place
        self.size = self._place.count
        self._sizes = [len(share.envs_of(rank)) for rank in range(self.size)]
        parts = dict(state)
        for name, part in state.items():
            if isinstance(part, torch.nn.Module):
                parts |= dict(part.named_modules(prefix=name))
        self._normalizers = {name: part for name, part in parts.items() if name.endswith(POOLED)}

    def meet(self) -> str:
        own = [outline(self._envs.observation_space), describe_space(self._envs.action_space)]
        spaces = [(observations, build_space(actions)) for observations, actions in self._channel.gather(own)]
        if odd := [rank for rank, each in enumerate(spaces) if each != spaces[0]]:
            raise UsageError(
                f"the environment has other spaces in {self._place.name_of(odd[0])} than in the first. "
                "Give every machine the same version of it."
            )
        carrier = self._channel.use_device(next(self._state["agent"].parameters()).device)
        sizes = " or ".join(map(str, sorted(set(self._sizes))))
        return f"{self.size} processes with {sizes} of the environments each, over {carrier}"

    def share_state(self) -> None:
        states = self.from_first({name: part.state_dict() for name, part in self._state.items()})
        for name, part in self._state.items() if self._place.rank else ():
            try:
                part.load_state_dict(states[name])
            except (KeyError, ValueError, RuntimeError) as error:
                raise RunError(f"its {name} is not built as the first process's is ({first_line(error)}).") from None
        self._before = self._statistics()

    def from_first(self, value: Any = None) -> Any:
        return self._channel.from_first(value)

    def wait_for_first(self) -> None:
        self._channel.wait_for_first()

    def _statistics(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self._normalizers.items()}
        return map_tensors(states, lambda tensor: tensor.to("cpu", copy=True))

    def pool(self, values: dict[str, float]) -> Report:
        own = [values, self._tally.moments(), self._episodes_as_rows(), oldest_age(self._envs), self._statistics()]
        all_values, tallies, tables, ages, statistics = zip(*self._channel.gather(own))
        for name, state in pooled_states(self._before, list(statistics)).items():
            self._normalizers[name].load_state_dict(state)
        self._before = self._statistics()
        rows = sorted(torch.cat(tables).tolist())
        episodes = [Episode(int(at), total, int(size), None if np.isnan(won) else won) for at, total, size, won in rows]
        return Report(self._tally.charts(tallies) | self._means(list(all_values)), episodes, max(ages))

    def _episodes_as_rows(self) -> torch.Tensor:
        """Each at the step that it would have in one process with all the environments."""
        rows, own = [], self._share.envs
        for episode in self._envs.take_episodes():
            time, index = divmod(episode.step - 1, len(own))
            success = np.nan if episode.success is None else episode.success
            rows.append([time * self._share.num_envs + own[index] + 1, episode.total_reward, episode.length, success])
        return torch.tensor(rows, dtype=torch.float64).view(-1, 4)

    def _means(self, reports: list[dict[str, float]]) -> dict[str, float]:
        means = {}
        for tag in dict.fromkeys(tag for report in reports for tag in report):
            given = [(size, report[tag]) for size, report in zip(self._sizes, reports) if tag in report]
            means[tag] = sum(size * value for size, value in given) / sum(size for size, _ in given)
        return means

    def asks_to_stop(self, callback: stopping.Callback | None, metrics: dict[str, Any]) -> bool:
        answers = self._channel.exchange(bytes([stopping.asks_to_stop(callback, metrics)]))
        return any(answer[0] for answer in answers)


def pooled_states(before: Any, states: list[Any]) -> Any:
    """Each process has added its own rows to the same running moments. Count the rows from before only once.

    Moments are a `count`, a `mean` and a `var`, under nested or dotted keys. All else is the first process's.
    """
    if not isinstance(before, dict):
        return states[0]
    merged = {key: pooled_states(before[key], [state[key] for state in states]) for key in before}
    for prefix in [key.removesuffix("count") for key in map(str, before) if key.endswith("count")]:
        keys = [prefix + name for name in ("count", "mean", "var")]
        if all(key in before for key in keys):
            parts = [_moments(state, keys, 1) for state in states] + [_moments(before, keys, 1 - len(states))]
            if np.all(sum(count for count, _, _ in parts)):
                for key, value in zip(keys, pooled(parts)):
                    merged[key] = torch.tensor(value) if torch.is_tensor(before[key]) else int(value)
    return merged


def _moments(state: Mapping[str, Any], keys: list[str], times: int) -> Moments:
    count, mean, variance = (torch.as_tensor(state[key]).numpy() for key in keys)
    return times * count, mean, variance
