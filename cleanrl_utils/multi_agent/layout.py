"""A game's moment as one row of numbers, and where each agent and each team finds its part of that row."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.multi_agent.flags import GameArgs
from cleanrl_utils.spaces.actions import choices_of
from cleanrl_utils.spaces.encoded import Encoded, outline, visible_columns
from cleanrl_utils.spaces.nesting import is_named


def row_space(observations: Mapping[str, Encoded], choices: int, state_size: int) -> Encoded:
    """It ends in a 0 and a 1, so that any agent's input, with its one-hot id, is a choice of columns."""
    sizes = {"legal": choices, "acts": len(observations), "state": state_size, "constants": 2}
    others = [(name, spaces.Box(-np.inf, np.inf, (size,))) for name, size in sizes.items()]
    return Encoded(spaces.Dict([("obs", spaces.Dict(list(observations.items()))), *others]))


def _slices(sizes: Sequence[int], start: int = 0) -> list[slice]:
    ends = (start + np.cumsum(sizes)).tolist()
    return [slice(end - size, end) for end, size in zip(ends, sizes)]


def kind_of(name: str) -> str:
    return re.sub(r"[\W_]*\d+$", "", name) or "agent"


@dataclass
class Team:
    """Agents that share a policy. An input is an agent's observation, its id, and what only the critic reads."""

    name: str
    members: list[int]  # places among the game's agents
    action_space: Any
    seen: list[int]  # the part of an input that the actor reads
    holds: np.ndarray  # [agents]  true for the members
    inputs: np.ndarray  # [agents, input_size]  columns of the row. In these three, only the members' rows count.
    legal: np.ndarray  # [agents, choices]
    moves: np.ndarray  # [agents, numbers]  columns of the joint action

    @property
    def input_size(self) -> int:
        return self.inputs.shape[1]


class Layout:
    """From the spaces of a `Game`, or those that a checkpoint has kept of one."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        parts = observation_space.source
        self.names: list[str] = list(parts["obs"])
        self.observation_spaces: list[Encoded] = list(parts["obs"].values())
        self.action_spaces: list[Any] = list(getattr(action_space, "source", action_space).values())
        self.obs = _slices([space.shape[0] for space in self.observation_spaces])
        self.legal = _slices([int(choices_of(space)[1].sum()) for space in self.action_spaces], self.obs[-1].stop)
        self.acts, self.state = _slices([len(self.names), parts["state"].shape[0]], self.legal[-1].stop)
        self.moves = _slices([math.prod(space.shape) for space in self.action_spaces])
        self.columns = np.arange(observation_space.shape[0])

    def teams(self, args: GameArgs) -> list[Team]:
        groups: list[list[int]] = []
        for agent in range(len(self.names)):
            if group := next((group for group in groups if self._shares(group[0], agent, args)), None):
                group.append(agent)
            else:
                groups.append([agent])
        entries = [name for space in self.observation_spaces for name in space.entries()]
        for key in args.critic_only_keys:
            if not any(is_named(name, [key]) for name in entries):
                raise UsageError(f"--critic-only-keys: no agent's observation has an entry {key}. Check the spelling.")
        kinds = [kind_of(self.names[group[0]]) for group in groups]
        names = [kind if kinds.count(kind) == 1 else self.names[group[0]] for kind, group in zip(kinds, groups)]
        return [self._team(name, group, args) for name, group in zip(names, groups)]

    def _shares(self, first: int, agent: int, args: GameArgs) -> bool:
        observations = [outline(self.observation_spaces[each]) for each in (first, agent)]
        actions = [self.action_spaces[each] for each in (first, agent)]
        is_alike = observations[0] == observations[1] and actions[0] == actions[1]
        if args.share_policy == "all" and not is_alike:
            raise UsageError(
                f"--share-policy all needs agents with the same spaces. {self.names[first]} observes {observations[0]} "
                f"and acts in {actions[0]}, but {self.names[agent]} observes {observations[1]} and acts in "
                f"{actions[1]}. Leave the flag out, and only agents of one kind share."
            )
        is_one_kind = kind_of(self.names[first]) == kind_of(self.names[agent])
        return args.share_policy == "all" or (args.share_policy == "kind" and is_alike and is_one_kind)

    def _team(self, name: str, members: list[int], args: GameArgs) -> Team:
        columns, space = self.columns, self.observation_spaces[members[0]]
        ids = np.eye(len(members), len(members) if args.agent_ids and len(members) > 1 else 0, dtype=int)
        inputs = [
            np.r_[columns[self.obs[each]], columns[-2 + own], columns[self.state]] for each, own in zip(members, ids)
        ]
        legal = [columns[self.legal[each]] for each in members]
        moves = [np.arange(self.moves[each].start, self.moves[each].stop) for each in members]
        hidden = [key for key in args.critic_only_keys if any(is_named(entry, [key]) for entry in space.entries())]
        seen = visible_columns(space, hidden) + list(range(space.shape[0], space.shape[0] + ids.shape[1]))
        holds = np.isin(np.arange(len(self.names)), members)
        tables = (np.array(table)[holds.cumsum() - 1] for table in (inputs, legal, moves))
        return Team(name, members, self.action_spaces[members[0]], seen, holds, *tables)
