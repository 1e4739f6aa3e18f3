"""Who plays against whom, and who has won. PettingZoo says neither, so both are read from the rewards."""

import numpy as np

from cleanrl_utils.base.errors import UsageError, raised_by_users_code
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.multi_agent.game import REWARD, Game
from cleanrl_utils.multi_agent.layout import kind_of

FEWEST_STEPS, MOST_STEPS = 500, 10_000  # of random play
ENOUGH = 100  # steps that change several agents' rewards, or four times as many games that pay something
CLEAR = 3.5  # standard errors, for two agents; more pairs need more


def _has_shown_enough(changes: np.ndarray, returns: np.ndarray) -> bool:
    """Steps count by their size, so that a rare catch is waited for beside a small reward in every step."""
    sizes = np.sort(np.abs(changes))[:, -2:].prod(1)
    return sizes.sum() ** 2 > ENOUGH * np.square(sizes).sum() or returns.any(1).sum() >= 4 * ENOUGH


def play_at_random(game: Game, most_steps: int = MOST_STEPS) -> tuple[np.ndarray, np.ndarray]:
    """How each reward differs from the one before it, [steps, agents], and the returns, [games, agents].

    The seed is fixed, so that all runs on one game find the same sides.
    """
    rewards, returns = [], []
    with own_random_streams(0), raised_by_users_code("the environment"):
        game.reset(seed=0)
        for _ in range(most_steps // FEWEST_STEPS):
            for _ in range(FEWEST_STEPS):
                _, _, terminated, truncated, _ = game.step(game.action_space.sample())
                rewards.append(game.outcome[REWARD].copy())
                if terminated or truncated:
                    returns.append(game.returns)
                    game.reset()
            if not np.isfinite(rewards).all():
                raise UsageError("it returned a reward that is NaN or infinite. Fix the environment.")
            seen = np.diff(rewards, axis=0), np.reshape(returns, (-1, len(game.returns)))
            if _has_shown_enough(*seen):
                break
    return seen


def find_sides(changes: np.ndarray, returns: np.ndarray, names: list[str]) -> tuple[int, ...]:
    """A number for each agent. Two are rivals if one's reward clearly falls as the other's rises, or one's return."""
    agents = changes.shape[1]
    products, sizes = changes.T @ changes, np.abs(changes).T @ np.abs(changes)
    errors = np.sqrt(np.square(changes).T @ np.square(changes))
    by_step = products / np.where(np.abs(products) > sizes / 3, errors, np.inf)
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
    sides, kinds = list(range(agents)), np.array([kind_of(name) for name in names])
    for agent in range(agents):
        is_alike = (returns == returns[:, [agent]]).all(0) & returns.any()
        is_kin = kinds == kinds[agent]
        is_kin &= not (evidence[np.ix_(is_kin, is_kin)] < -clear).any()  # a kind is a side, unless it has rivals in it
        allies = np.flatnonzero((evidence[agent] > clear) | is_alike | is_kin)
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
