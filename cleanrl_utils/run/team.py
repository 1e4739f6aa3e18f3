"""What the processes of one run tell each other as it starts, and after each update."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from cleanrl_utils.base.errors import RunError, UsageError, first_line
from cleanrl_utils.base.moments import Moments, pooled
from cleanrl_utils.envs.vector import Envs, Episode
from cleanrl_utils.hardware import ranks
from cleanrl_utils.spaces.encoded import build_space, describe_space, outline
from cleanrl_utils.store.checkpoint import map_tensors

POOLED = "normalizer"  # a part or a submodule whose name ends so learns in each process alone, and is pooled afterwards


class Report(NamedTuple):
    """Of one iteration, in one process or in all."""

    values: dict[str, float]
    tallies: list[dict[str, Moments]]  # one for each process
    episodes: list[Episode]
    oldest_age: int  # of the episodes under way


class Team:
    """Checks that the processes can work together, and keeps their state equal."""

    def __init__(self, envs: Envs, state: Mapping[str, Any], share: ranks.Share) -> None:
        self._state, self._share, place = state, share, share.channel.place
        own = [outline(envs.observation_space), describe_space(envs.action_space)]
        spaces = [(observations, build_space(actions)) for observations, actions in share.channel.gather(own)]
        if odd := [rank for rank, each in enumerate(spaces) if each != spaces[0]]:
            raise UsageError(
                f"the environment has other spaces in {place.name_of(odd[0])} than in the first. "
                "Give every machine the same version of it."
            )
        carrier = share.channel.use_device(next(state["agent"].parameters()).device)
        self._sizes = [len(share.envs_of(rank)) for rank in range(place.count)]
        sizes = " or ".join(map(str, sorted(set(self._sizes))))
        self.description = f"{place.count} processes with {sizes} of the environments each, over {carrier}"
        parts = dict(state)
        for name, part in state.items():
            if isinstance(part, torch.nn.Module):
                parts |= dict(part.named_modules(prefix=name))
        self._normalizers = {name: part for name, part in parts.items() if name.endswith(POOLED)}

    def share_state(self) -> None:
        """Give every process the first one's."""
        states = ranks.from_first(_copied(self._state))
        for name, part in () if ranks.is_first() else self._state.items():
            try:
                part.load_state_dict(states[name])
            except (KeyError, ValueError, RuntimeError) as error:
                raise RunError(f"its {name} is not built as the first process's is ({first_line(error)}).") from None
        self._before = _copied(self._normalizers)

    def pool(self, own: Report) -> Report:
        """After an update. The normalisers are equal from here on."""
        message = [own.values, *own.tallies, self._as_rows(own.episodes), own.oldest_age, _copied(self._normalizers)]
        values, tallies, tables, ages, statistics = zip(*self._share.channel.gather(message))
        for name, state in pooled_states(self._before, list(statistics)).items():
            self._normalizers[name].load_state_dict(state)
        self._before = _copied(self._normalizers)
        rows = sorted(torch.cat(tables).tolist())
        episodes = [Episode(int(at), total, int(size), None if np.isnan(won) else won) for at, total, size, won in rows]
        return Report(self._means(values), list(tallies), episodes, max(ages))

    def _as_rows(self, episodes: list[Episode]) -> torch.Tensor:
        """Each at the step that it would have in one process with all the environments."""
        rows, own = [], self._share.envs
        for episode in episodes:
            time, index = divmod(episode.step - 1, len(own))
            success = np.nan if episode.success is None else episode.success
            rows.append([time * self._share.num_envs + own[index] + 1, episode.total_reward, episode.length, success])
        return torch.tensor(rows, dtype=torch.float64).view(-1, 4)

    def _means(self, reports: tuple[dict[str, float], ...]) -> dict[str, float]:
        means = {}
        for tag in dict.fromkeys(tag for report in reports for tag in report):
            given = [(size, report[tag]) for size, report in zip(self._sizes, reports) if tag in report]
            means[tag] = sum(size * value for size, value in given) / sum(size for size, _ in given)
        return means


def _copied(parts: Mapping[str, Any]) -> dict[str, Any]:
    states = {name: part.state_dict() for name, part in parts.items()}
    return map_tensors(states, lambda tensor: tensor.to("cpu", copy=True))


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
