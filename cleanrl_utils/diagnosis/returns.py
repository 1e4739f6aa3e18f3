"""Checks of the return: its course in training, and the final evaluation beside it."""

from typing import NamedTuple

import numpy as np

from cleanrl_utils.diagnosis.history import LENGTH, RETURN, Finding, History, figure
from cleanrl_utils.store.events import FINAL_RETURNS

PARTS = 10
FEWEST_EPISODES = 8  # in a stretch
FALL = 0.4  # of the rise to the peak
LATE_RISE = 0.17  # of the whole rise
EVALUATION_GAP = 0.5  # of what was learned
HIGHER_PAY = 1.5  # for a step, in short episodes against the last ones
SATURATED = 0.6  # a mean right on a bound leaves half of the actions inside it


class Stretch(NamedTuple):
    step: float  # of its last episode
    mean: float
    error: float  # the standard error of that mean


def _stretch(step: float, returns: np.ndarray) -> Stretch:
    return Stretch(step, returns.mean(), returns.std() / np.sqrt(max(1, len(returns) - 1)))


def stretches(run: History, parts: int = PARTS) -> list[Stretch]:
    """The run in equal parts. One with few episodes is joined to the one before it."""
    steps, returns = run.series(RETURN)
    found = []
    end = len(returns)
    for start in np.searchsorted(steps, np.arange(parts)[::-1] * run.step / parts):
        if end - start >= FEWEST_EPISODES:
            found.append(_stretch(steps[end - 1], returns[start:end]))
            end = start
    return found[::-1]


def _is_clearly_above(high: Stretch, low: Stretch, least: float, errors: float = 3) -> bool:
    return high.mean - low.mean > max(least, errors * np.hypot(high.error, low.error))


def had_learned_by(run: History, step: float) -> bool:
    """Whether the return rose, and had made most of that rise by then. After that, a policy does well to be sure."""
    course = stretches(run, 2 * PARTS)
    if not (so_far := [stretch for stretch in course if stretch.step <= step]):
        return False
    best = max(stretch.mean for stretch in course)
    return _is_clearly_above(so_far[-1], course[0], 0.8 * (best - course[0].mean))


def return_fell(run: History) -> Finding | None:
    if len(course := stretches(run, 2 * PARTS)) < 3:
        return None
    place = max(range(len(course)), key=lambda index: course[index].mean)
    peak = course[place]
    last = max(course[-2:], key=lambda stretch: stretch.mean)
    rise = peak.mean - min(stretch.mean for stretch in course[: place + 1])
    # The best of twenty noisy means stands out by chance, so the margin is wider than elsewhere.
    if not _is_clearly_above(peak, last, max(FALL * rise, 0.1 * abs(peak.mean)), errors=4):
        return None
    evidence = (
        f"The return peaked and fell: it was {figure(peak.mean)} at step {peak.step:,.0f}, and ends at "
        f"{figure(course[-1].mean)}."
    )
    advice = "Try a lower --learning-rate" + (", and --anneal-lr." if run.is_off("anneal_lr") else ".")
    if "eval_interval" in run.config:
        advice += " With --eval-interval, the best policy on the way is kept as best.pt."
    return Finding("return_fell", evidence, advice)


def only_stays_alive(run: History) -> Finding | None:
    """Where staying alive is the whole task, no episode is paid more for a step than the longest ones are."""
    returns, lengths = run.values(RETURN), run.values(LENGTH)
    pays_rarely = (run.values("charts/rewarded_steps")[-1:] < 0.9).any()
    if len(returns) != len(lengths) or len(returns) < FEWEST_EPISODES or pays_rarely:
        return None
    last_returns, last_lengths = returns[-FEWEST_EPISODES:], lengths[-FEWEST_EPISODES:]
    pay = last_returns.sum() / last_lengths.sum()
    short = lengths <= lengths.max() / 2
    if pay <= 0 or np.median(last_lengths) < 0.9 * lengths.max() or short.sum() < 3 * FEWEST_EPISODES:
        return None
    if (possible := np.percentile(returns[short] / lengths[short], 90)) < HIGHER_PAY * pay:
        return None
    evidence = (
        f"The policy only stays alive: its last episodes take {figure(np.median(last_lengths))} steps and earn "
        f"{figure(pay)} a step, though a tenth of those that ended early earned {figure(possible)} or more."
    )
    advice = (
        "Standing still may be the safest way to be paid: look with render. Lower the reward for staying alive "
        "(healthy_reward in MuJoCo's --env-kwargs), or try another --seed."
    )
    return Finding("only_stays_alive", evidence, advice)


def saturated_actions(run: History) -> Finding | None:
    """Actions at their bounds are often the best there are, so they count only if the return has gone nowhere."""
    shares, returns = run.values("charts/saturated_actions"), run.values(RETURN)
    if not len(shares) or len(course := stretches(run)) < 3 or run.config.get("init_from"):
        return None
    first, last = _stretch(0, returns[:FEWEST_EPISODES]), course[-1]
    share = np.median(shares[len(shares) // 2 :])
    if share < SATURATED or _is_clearly_above(last, first, 0.1 * abs(first.mean)):
        return None
    evidence = (
        f"The actions are saturated and the return is flat: {share:.0%} of them lie at their bounds, and it has gone "
        f"from {figure(first.mean)} to {figure(last.mean)}. Beyond a bound all actions are alike, so none is preferred."
    )
    advice = run.advise(
        ("bound_coef", f"Try --bound-coef {max(0.01, 10 * run.number('bound_coef')):g}, to keep the means inside."),
        ("init_logstd", "If the noise is wider than the bounds, lower --init-logstd."),
        otherwise="Lower the policy's noise.",
    )
    advice += " Give --rescale-actions." * run.is_off("rescale_actions") + " Give --norm-obs." * run.is_off("norm_obs")
    return Finding("saturated_actions", evidence, advice)


def still_rising(run: History) -> Finding | None:
    """From the eighth tenth to the last, a straight line makes 2/9 of its rise. One that levels off makes far less."""
    if not run.ended or run.summary.get("stop_reason") == "target_return" or len(course := stretches(run)) < 4:
        return None
    last = course[-1]
    before = [stretch for stretch in course if stretch.step <= last.step - 0.15 * run.step]
    is_level = not np.ptp(run.values(RETURN)[-FEWEST_EPISODES:])  # as when each episode reaches the time limit
    if not before or is_level:
        return None
    earlier = max(before, key=lambda stretch: stretch.mean)
    rise = last.mean - min(stretch.mean for stretch in course)
    if not _is_clearly_above(last, earlier, LATE_RISE * rise):
        return None
    evidence = (
        f"The return is still rising at the end: from {figure(earlier.mean)} at step {earlier.step:,.0f} to "
        f"{figure(last.mean)} at step {last.step:,.0f}, which is {(last.mean - earlier.mean) / rise:.0%} of its gain."
    )
    rounded = int(float(f"{3 * run.step:.1g}"))
    return Finding("still_rising", evidence, f"Train for longer: try --total-timesteps {rounded}.")


def evaluation_below_training(run: History) -> Finding | None:
    returns = run.values(FINAL_RETURNS)
    if not len(returns) or not (course := stretches(run)):
        return None
    training = course[-1]
    evaluation = _stretch(run.step, returns)
    learned = max(training.mean - min(stretch.mean for stretch in course), abs(training.mean) / 2)
    if not _is_clearly_above(training, evaluation, EVALUATION_GAP * learned):
        return None
    evidence = (
        f"The evaluation is far below training: {figure(evaluation.mean)} over {len(returns)} episodes, against "
        f"{figure(training.mean)} in the last training episodes."
    )
    lengths = run.values(LENGTH)[-100:]
    if len(lengths) and 0 < run.number("eval_max_steps") < lengths.mean():
        advice = f"Evaluation episodes are cut short. Try --eval-max-steps {lengths.max():.0f}."
    else:
        flag = "--final-entropy" if run.replays else "--ent-coef"
        advice = (
            "An evaluation takes the likeliest action, so the policy may rely on its noise: check with evaluate "
            f"--no-deterministic. If so, lower {flag}, train for longer, or give the policy memory."
        )
    return Finding("evaluation_below_training", evidence, advice)
