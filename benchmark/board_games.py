"""Judge a trained tic-tac-toe or connect-four policy by opponents that search.

python benchmark/board_games.py RUN_DIR

Tic-tac-toe: every game that any opponent can play against it. Connect four: games against a search of two moves, its
own and the reply. That takes a win, avoids a move that lets the policy win at once, and otherwise plays at random.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pettingzoo
import torch

from cleanrl.ppo_multi_agent import load_policy
from cleanrl_utils.base.errors import UsageError, exit_on_error
from cleanrl_utils.config.flags import Positional, parse_flags
from cleanrl_utils.config.rules import PositiveInt

RESULTS = {1: "wins", 0: "draws", -1: "losses"}


@dataclass(kw_only=True)
class Args:
    """Judge a board-game policy by opponents that search."""

    run_dir: Positional[str]  # a run folder, or a checkpoint file
    games: PositiveInt = 500  # of connect four, from each seat


def every_game(policy: Any, agent: str, env: Any, moves: tuple[int, ...] = ()) -> Iterator[int]:
    """The result of each way in which the opponent can go on from these moves."""
    env.reset()
    for earlier in moves:
        env.step(earlier)
    obs, _, terminated, _, _ = env.last()
    if terminated:
        yield env.rewards[agent]
        return
    is_ours = env.agent_selection == agent
    for move in [policy.act(obs, agent=agent)] if is_ours else np.flatnonzero(obs["action_mask"]).tolist():
        yield from every_game(policy, agent, env, (*moves, move))


def completes_four(own: np.ndarray, row: int, column: int) -> bool:
    for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
        length = 1
        for sign in (1, -1):
            y, x = row + sign * down, column + sign * right
            while 0 <= y < 6 and 0 <= x < 7 and own[y, x]:
                length, y, x = length + 1, y + sign * down, x + sign * right
        if length >= 4:
            return True
    return False


def two_move_search(board: np.ndarray, generator: np.random.Generator) -> int:  # [rows, columns, own and other]
    free = 5 - board.sum((0, 2))  # each column's lowest free row
    columns = np.flatnonzero(free >= 0).tolist()
    safe = []
    for column in columns:
        if completes_four(board[..., 0], free[column], column):
            return column
        after = free - (np.arange(7) == column)
        if not any(after[reply] >= 0 and completes_four(board[..., 1], after[reply], reply) for reply in columns):
            safe.append(column)
    return generator.choice(safe or columns)


def games_against_search(policy: Any, agent: str, env: Any, games: int) -> Iterator[int]:
    generator = np.random.default_rng(0)
    for _ in range(games):
        env.reset()
        while not env.terminations[agent]:
            obs, is_ours = env.observe(env.agent_selection), env.agent_selection == agent
            env.step(policy.act(obs, agent=agent) if is_ours else two_move_search(obs["observation"], generator))
        yield env.rewards[agent]


def main(args: Args) -> None:
    torch.set_num_threads(1)
    policy = load_policy(args.run_dir)
    for game in ("classic/tictactoe-v3", "classic/connect_four-v3"):
        env = pettingzoo.make("aec", game)
        if getattr(policy, "agents", None) == env.possible_agents:
            break
    else:
        raise UsageError(f"{args.run_dir} is no run of tic-tac-toe or connect four.")
    for agent in policy.agents:
        is_small = "tictactoe" in game
        counts = Counter(
            every_game(policy, agent, env) if is_small else games_against_search(policy, agent, env, args.games)
        )
        print(f"as {agent}: " + ", ".join(f"{counts[result]} {name}" for result, name in RESULTS.items()))


if __name__ == "__main__":
    with exit_on_error():
        main(parse_flags(Args))
