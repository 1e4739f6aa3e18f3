"""The trained policies of all of a game's agents."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.base.errors import UsageError, did_you_mean
from cleanrl_utils.base.files import file_name
from cleanrl_utils.multi_agent.flags import GameArgs
from cleanrl_utils.multi_agent.layout import Layout, Team
from cleanrl_utils.multi_agent.seat import as_declared, mask_in
from cleanrl_utils.policy.acting import TrainedPolicy
from cleanrl_utils.policy.evaluation import Moment
from cleanrl_utils.spaces.masks import LEGAL
from cleanrl_utils.spaces.nesting import is_named
from cleanrl_utils.store.checkpoint import Checkpoint, stored_args, stored_spaces


def stored_teams(checkpoint: Checkpoint) -> list[Team]:
    return Layout(*stored_spaces(checkpoint)).teams(stored_args(GameArgs, checkpoint))


class Player(TrainedPolicy):
    """One agent's policy, which is like that of any task for one agent. `checkpoint` has that agent's spaces."""

    def __init__(self, policy: nn.Module, team: Team, place: int, layout: Layout, checkpoint: Checkpoint) -> None:
        super().__init__()
        name, space = layout.names[place], layout.observation_spaces[place]
        self.policy, self._columns, self._legal_columns = policy, layout.obs[place], layout.legal[place]
        is_one = team.inputs[place, space.shape[0] :] == layout.columns[-1]
        self.rest = nn.Buffer(torch.from_numpy(is_one).float())  # its id, and zeros for what only the critic reads
        spaces = {"observation": checkpoint["spaces"]["observation"]["source"]["entries"]["obs"]["entries"][name]}
        spaces["action"] = checkpoint["spaces"]["action"]["entries"][name]
        keys = checkpoint["config"]["critic_only_keys"]
        hidden = [key for key in keys if any(is_named(entry, [key]) for entry in space.entries())]
        self.checkpoint = checkpoint | {"spaces": spaces, "config": checkpoint["config"] | {"critic_only_keys": hidden}}
        self.ready(self.checkpoint)

    def forward(self, obs: Tensor, deterministic: bool = True, legal: Tensor | None = None) -> Tensor:
        return self.policy(torch.cat([obs, self.rest.expand(obs.shape[0], -1)], -1), deterministic, legal)

    def own(self, moments: Sequence[Moment]) -> list[Moment]:
        """Its part of a game's moments. Until its first move it has no mask, and there all counts as legal."""
        masks = [moment.obs[self._legal_columns] != 0 for moment in moments]
        infos = [{LEGAL: mask | ~mask.any()} for mask in masks]
        return [Moment(each.step, each.obs[self._columns], info=info) for each, info in zip(moments, infos)]

    def _legal(self, obs: Any, mask: Any) -> np.ndarray | None:
        """A mask counts even if the run met none in its first games, and so did not note it."""
        if mask is None or not self.mask_layout.size:
            return super()._legal(obs, mask)
        return self.mask_layout.check(self.mask_layout.flat(mask))


def move(players: Mapping[int, Player], layout: Layout, rows: Tensor, deterministic: bool, moves: Tensor) -> None:
    """Write into the joint actions, [games, numbers], those of the players that are to move."""
    for place in rows[:, layout.acts].any(0).nonzero().flatten().tolist():
        if place in players:
            actions = players[place](rows[:, layout.obs[place]], deterministic, rows[:, layout.legal[place]] != 0)
            moves[:, layout.moves[place]] = actions.reshape(len(rows), -1)


class Lineup(nn.Module):
    """`policies` has one for each team, and so has each member of `pool`."""

    def __init__(self, policies: Any, checkpoint: Checkpoint, pool: Sequence[Any] = ()) -> None:
        super().__init__()
        self.layout, self._teams = Layout(*stored_spaces(checkpoint)), stored_teams(checkpoint)
        self._checkpoint, self._pool = checkpoint, list(pool)
        self.agents = self.layout.names
        self.sides, self.self_play = np.array(checkpoint["config"]["sides"]), checkpoint["config"]["self_play"]
        self.players = self._seated(policies)
        self._own = nn.ModuleList(self.players.values())
        self.requires_grad_(False).eval()

    def _seated(self, policies: Any) -> dict[int, Player]:
        seats = sorted((place, index) for index, team in enumerate(self._teams) for place in team.members)
        return {
            place: Player(policies[index], self._teams[index], place, self.layout, self._checkpoint)
            for place, index in seats
        }

    def earlier(self) -> list[dict[int, Player]]:
        """The players of each member of the run's pool."""
        return [self._seated(policies) for policies in self._pool]

    def player(self, agent: Any) -> Player:
        if agent is None and len(self.agents) == 1:
            return self.players[0]
        if str(agent) not in self.agents:
            problem = "say whose action you want, with agent=" if agent is None else f"there is no agent {agent}"
            hint = did_you_mean(str(agent), self.agents)
            raise UsageError(f"{problem}.{hint} The agents are: {', '.join(self.agents)}.")
        return self.players[self.agents.index(str(agent))]

    def files_for(self, path: Path) -> dict[Path, Player]:
        """A file beside `path` for each agent. Names that a file system would not tell apart get their places."""
        names = [file_name(name)[:100] for name in self.agents]
        if len({name.lower() for name in names}) < len(names):
            names = [f"{place}-{name}" for place, name in enumerate(names)]
        return {path.with_stem(f"{path.stem}-{name}"): player for name, player in zip(names, self.players.values())}

    def forward(self, rows: Tensor, deterministic: bool = True) -> Tensor:
        """For a batch from the script's `make_env`: the moves of all agents."""
        moves = torch.zeros(len(rows), self.layout.moves[-1].stop, dtype=torch.float64)
        move(self.players, self.layout, rows, deterministic, moves)
        return moves

    def act(self, obs: Any, deterministic: bool = True, action_mask: Any = None, *, agent: Any = None) -> Any:
        """That agent's action for its observation, as the game gives it. A mask from `info` goes in `action_mask`."""
        player = self.player(agent)
        mask = mask_in(obs) if action_mask is None and player.mask_layout.size else action_mask
        try:
            return player.act(as_declared(obs, player.observation_space.source), deterministic, mask)
        except UsageError as error:
            raise UsageError(f"for the agent {agent}, {error}") from None

    def reset(self) -> None:
        """Call at the start of each game, if the policy stacks frames."""
        for player in self.players.values():
            player.reset()
