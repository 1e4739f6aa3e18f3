"""Play a trained policy from each side of a game against an opponent, and count wins, draws and losses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from cleanrl_utils.base.errors import UsageError, warn
from cleanrl_utils.multi_agent.game import REWARD
from cleanrl_utils.multi_agent.lineup import Lineup, Player, move
from cleanrl_utils.multi_agent.sides import result_of, side_names, sides_by_name
from cleanrl_utils.policy.evaluation import Evaluation, evaluate_policy
from cleanrl_utils.spaces.encoded import misfit

Opponent = Mapping[int, Player]  # by an agent's place. One that it has no player for moves at random.
RANDOM: Opponent = {}
RESULT = "result_of_the_game"
RESULTS = {"wins": 1, "draws": 0, "losses": -1}


class Versus(gym.Wrapper):
    """A game as one side sees it. The opponent samples its moves: two that never vary would play only one game."""

    def __init__(self, game: Any, sides: np.ndarray, side: int, opponents: Sequence[Opponent]) -> None:
        super().__init__(game)
        self._game, self._layout = game, game.layout
        self._sides, self._side, self._opponents = sides, side, opponents
        self._is_ours = np.repeat(sides == side, [part.stop - part.start for part in game.layout.moves])

    def _ours(self, row: np.ndarray) -> np.ndarray:
        self._row = row.copy()
        row[self._layout.acts] *= self._sides == self._side
        return row

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        opponent = self._opponents[(seed or 0) % len(self._opponents)]
        self._players = {place: player for place, player in opponent.items() if self._sides[place] != self._side}
        row, info = self._game.reset(seed=seed)
        return self._ours(row), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        game, moves = self._game, torch.from_numpy(self.action_space.sample()[None])
        with torch.inference_mode():
            move(self._players, self._layout, torch.from_numpy(self._row[None]), False, moves)
        row, _, terminated, truncated, info = game.step(np.where(self._is_ours, action, moves[0].numpy()))
        reward = game.outcome[REWARD, self._sides == self._side].mean()
        info[RESULT] = result_of(game.returns, self._sides, self._side)
        return self._ours(row), reward, terminated, truncated, info


def interval(count: int, games: int) -> tuple[float, float]:
    """Of a rate, at 95% (Wilson 1927). Unlike the normal one, it has a width even if every game was won."""
    z = 1.959963984540054
    centre, radius = count + z**2 / 2, z * math.sqrt(count * (games - count) / games + z**2 / 4)
    return max(0.0, (centre - radius) / (games + z**2)), min(1.0, (centre + radius) / (games + z**2))


@dataclass
class Match(Evaluation):
    """Its returns are the mean for each of the policy's own agents."""

    results: dict[str, list[Any]] = field(default_factory=dict)  # for each side, each game's
    opponent: str = ""

    def rate(self, name: str) -> float:
        return float(np.mean(np.concatenate(list(self.results.values())) == RESULTS[name]))

    def seats(self) -> list[dict[str, Any]]:
        rows = []
        for agents, results in self.results.items():
            counts = {name: results.count(result) for name, result in RESULTS.items()}
            intervals = {name: interval(count, len(results)) for name, count in counts.items()}
            rows.append({"agents": agents, "games": len(results), **counts, "intervals": intervals})
        return rows

    def __str__(self) -> str:
        lines = [super().__str__(), f"Against {self.opponent}, with 95% intervals:"]
        for seat in self.seats():
            rates = (
                f"{name} {seat[name] / seat['games']:.1%} ({low:.1%} to {high:.1%})"
                for name, (low, high) in seat["intervals"].items()
            )
            lines.append(f"  as {seat['agents']}: {', '.join(rates)}")
        return "\n".join(lines)


def play_match(
    opponents: Sequence[Opponent],
    policy: Lineup,
    game: Any,
    *settings: Any,
    info_keys: Sequence[str] = (),
    **options: Any,
) -> Match:
    """The other arguments are those of `evaluate_policy`, for each side."""
    sides = policy.sides
    if not sides.any():
        sides = np.array(sides_by_name(policy.agents))
        warn(f"It was trained as one side, and now plays as {' against '.join(side_names(sides, policy.agents))}.")
    options["info_keys"] = (*info_keys, RESULT)
    match = Match([], 0, 0, opponent="the opponent" if any(opponents) else "a random player")
    for side, agents in enumerate(side_names(sides, policy.agents)):
        part = evaluate_policy(policy, Versus(game.unwrapped, sides, side, opponents), *settings, **options)
        match.results[agents] = part.info.pop(RESULT)["last"]
        match.returns += part.returns
        match.successes += part.successes
        match.capped, match.cap = match.capped + part.capped, part.cap
        for name, kinds in part.info.items():
            for kind, values in kinds.items():
                match.info.setdefault(name, {}).setdefault(kind, []).extend(values)
    return match


def judge(policy: Lineup, game: Any, *settings: Any, **options: Any) -> Match:
    """The match against a random player, scored by that and one against the pool: 1 for a win, and 1/2 for a draw."""
    matches = {"random": play_match([RANDOM], policy, game, *settings, **options)}
    matches["pool"] = play_match(policy.earlier() or [RANDOM], policy, game, *settings, **options)
    result = matches["random"]
    for name, match in matches.items():
        result.charts |= {f"eval/win_rate_{name}": match.rate("wins"), f"eval/loss_rate_{name}": match.rate("losses")}
    result.points = float(np.mean([match.rate("wins") + match.rate("draws") / 2 for match in matches.values()]))
    return result


def as_opponent(other: Any, policy: Lineup) -> Opponent:
    """Another run's policy, if it can play this one's game."""
    if not isinstance(other, Lineup) or other.agents != policy.agents:
        raise UsageError(f"--opponent must be a run of a game with the agents {', '.join(policy.agents)}.")
    for name, theirs, ours in zip(policy.agents, other.players.values(), policy.players.values()):
        problem = misfit(theirs.observation_space, ours.observation_space)
        if problem := problem or misfit(theirs.action_space, ours.action_space):
            raise UsageError(f"--opponent's {name} was trained for {problem}. Give a run of the same game.")
    return other.players
