"""Who plays against whom, and who has won. PettingZoo says neither, so both are read from the rewards."""

import numpy as np

from cleanrl_utils.base.errors import UsageError, raised_by_users_code
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.multi_agent.game import REWARD, Game
from cleanrl_utils.multi_agent.layout import kind_of

FEWEST_STEPS, MOST_STEPS = 1_000, 20_000  # of random play. It goes on while few rewards have come.
ENOUGH_CHANGES = 200
CLEAR = 3.5  # standard errors, for two agents; more pairs need more


def play_at_random(game: Game) -> tuple[np.ndarray, np.ndarray]:
    """How each reward differs from the one before it, [steps, agents], and the returns, [games, agents].

    The seed is fixed, so that all runs on one game find the same sides.
    """
    changes: list[np.ndarray] = []
    returns = []
    with own_random_streams(0), raised_by_users_code("the environment"):
        game.reset(seed=0)
        before = None
        for step in range(MOST_STEPS):
            if step >= FEWEST_STEPS and len(changes) >= ENOUGH_CHANGES:
                break
            _, _, terminated, truncated, _ = game.step(game.action_space.sample())
            rewards = game.outcome[REWARD].copy()
            if before is not None and (rewards != before).any():
                changes.append(rewards - before)
            before = rewards
            if terminated or truncated:
                returns.append(game.returns)
                game.reset()
                before = None
    agents = len(game.layout.names)
    return np.reshape(changes, (-1, agents)), np.reshape(returns, (-1, agents))


def find_sides(changes: np.ndarray, returns: np.ndarray) -> tuple[int, ...]:
    """A number for each agent. Two are rivals if one's reward clearly falls as the other's rises, or one's return."""
    signs, agents = np.sign(changes), changes.shape[1]
    agreements, counts = signs.T @ signs, np.abs(signs).T @ np.abs(signs)
    by_step = np.where(np.abs(agreements) > counts / 3, agreements / np.sqrt(counts.clip(1)), 0)
    by_game = np.zeros((agents, agents))
    if len(returns):
        centred = returns - returns.mean(0)
        deviations = np.where(centred.std(0) > 1e-9 * np.abs(returns).max(0), centred.std(0), np.inf)
        by_game = (centred / deviations).T @ (centred / deviations) / np.sqrt(len(returns))
    clear = np.sqrt(CLEAR**2 + 2 * np.log(max(1, agents * (agents - 1) / 2)))
    evidence = np.where(np.abs(by_game) > clear, by_game, by_step)  # in the end it is the return that counts
    if returns.any() and (np.abs(returns.sum(1)) <= 1e-9 * np.abs(returns).max()).all():
        evidence = np.where(returns.T @ returns < 0, -np.inf, evidence)  # a sum of 0 is clear from a single game
    if not (evidence < -clear).any():
        return (0,) * agents
    sides = list(range(agents))
    for agent in range(agents):
        is_alike = (returns == returns[:, [agent]]).all(0) & returns.any()
        allies = np.flatnonzero((evidence[agent] > clear) | is_alike)
        sides[agent] = sides[min([agent, *allies])]
    return numbered(sides)


def numbered(labels: list) -> tuple[int, ...]:
    """From 0, in the order in which they first come."""
    order = list(dict.fromkeys(labels))
    return tuple(map(order.index, labels))


def sides_by_name(names: list[str]) -> tuple[int, ...]:
    """Where the rewards show no rivals: each kind against the others, or with one kind, each agent."""
    if len(names) < 2:
        raise UsageError(f"{names[0]} is this game's only agent, so it has no opponent.")
    kinds = numbered([kind_of(name) for name in names])
    return kinds if max(kinds) else tuple(range(len(names)))


def side_names(sides: np.ndarray, names: list[str]) -> list[str]:
    return [", ".join(np.array(names)[sides == side]) for side in range(sides.max() + 1)]


def result_of(returns: np.ndarray, sides: np.ndarray, side: int) -> int:
    """1 if this side's mean return is above that of every other, 0 if it shares the top, and else -1."""
    means = np.bincount(sides, returns) / np.bincount(sides)
    lead = means[side] - np.delete(means, side).max()
    return int(np.sign(lead)) if abs(lead) > 1e-9 * np.abs(means).max() else 0
