"""Checks of what the task gives the learner: rewards, their scale, and the ends of episodes."""

import numpy as np

from cleanrl_utils.diagnosis.history import RETURN, Finding, History, figure, running_median

PATIENT_STEPS = 100_000  # a run in progress is given this many, or a quarter of its length, to meet a reward or an end
USUAL_LIMIT = 1000
FEWEST_EPISODES = 20
LARGE_VALUE_LOSS = 300.0
TINY_REWARD = 1e-3


def _had_its_chance(run: History) -> bool:
    patience = min(PATIENT_STEPS, run.number("total_timesteps") / 4)
    return run.from_start and (run.ended or run.step >= max(patience, PATIENT_STEPS / 10))


def _exploration_advice(run: History) -> str:
    if run.replays:  # its --ent-coef is only a first value
        random = "To keep the policy random, try --start-entropy 0.5 --final-entropy 0."
    else:
        random = f"To keep the policy random, try --ent-coef {max(0.01, 3 * run.number('ent_coef')):g}."
    return "Check that the task can pay, shape its reward, or start episodes nearer the goal. " + run.advise(
        ("novelty_coef", f"To explore more, try --novelty-coef {max(0.02, 5 * run.number('novelty_coef')):g}."),
        ("ent_coef", random),
        ("total_timesteps", "A rare reward may need more --total-timesteps."),
        otherwise="Or explore more.",
    )


def no_reward(run: History) -> Finding | None:
    rewarded = run.values("charts/rewarded_steps")
    seen = rewarded if len(rewarded) else run.values(RETURN)
    if not len(seen) or seen.any() or not _had_its_chance(run):
        return None
    what = f"each of {run.step:,} steps paid" if len(rewarded) else f"each of {len(seen):,} episodes returned"
    return Finding("no_reward", f"No reward has been seen: {what} exactly 0.", _exploration_advice(run))


def constant_return(run: History) -> Finding | None:
    """As on MountainCar, which pays -1 a step until the goal is found. A run that starts trained may be perfect."""
    returns = run.values(RETURN)
    if len(returns) < FEWEST_EPISODES or np.ptp(returns) or not returns[0] or run.config.get("init_from"):
        return None
    evidence = f"All {len(returns):,} episodes returned {figure(returns[0])}, so no reward tells good actions from bad."
    return Finding("constant_return", evidence, _exploration_advice(run))


def no_episode_ended(run: History) -> Finding | None:
    """A first episode that is cut short on purpose is not counted, so the first to count may end after two limits."""
    each = run.step / (run.number("num_envs") or 1)
    overdue = each > 2 * (run.number("max_episode_steps") or USUAL_LIMIT)
    if run.episodes or not _had_its_chance(run) or not (overdue or run.ended):
        return None
    advice = run.advise(
        ("max_episode_steps", "If the task has no time limit, give it one, such as --max-episode-steps 1000."),
        ("num_envs", "If its episodes are just long, raise --total-timesteps or lower --num-envs."),
        otherwise="Give the task a time limit, or train for longer.",
    )
    evidence = f"No episode has ended in {run.step:,} steps, {each:,.0f} in each environment, so there is no return."
    return Finding("no_episode_ended", evidence, advice)


def unscaled_rewards(run: History) -> Finding | None:
    if run.number("norm_reward"):
        return None
    sizes = run.values("charts/reward_rms")
    shares = run.values("charts/rewarded_steps")
    value_loss = running_median(run.values("losses/value_loss")).max(initial=0)
    if value_loss > LARGE_VALUE_LOSS:
        evidence = f"The rewards are large and not scaled: the value loss reached {figure(value_loss)}"
        if len(sizes):
            evidence += f", from rewards with a root mean square of {figure(np.median(sizes))}"
        if len(norms := run.values("losses/grad_norm")):
            evidence += f", and the gradient's norm reached {figure(norms.max())}"
    elif len(sizes) == len(shares) >= 3 and sizes.any() and not run.number("clip_rewards"):
        size = np.sqrt(np.square(sizes).sum() / shares.sum())  # of those that are not 0
        if size >= TINY_REWARD:
            return None
        evidence = f"The rewards are tiny and not scaled: at about {figure(size)}, they drown in the critic's errors"
    else:
        return None
    advice = run.advise(
        ("norm_reward", "Give --norm-reward."),
        ("clip_rewards", "On Atari, give --clip-rewards."),
        otherwise="Scale the rewards to about 1, as Gymnasium's NormalizeReward wrapper does.",
    )
    return Finding("unscaled_rewards", f"{evidence}.", advice)
