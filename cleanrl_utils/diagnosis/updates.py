"""Checks of the learner: the size of its steps, its critic, and the policy's randomness."""

import numpy as np

from cleanrl_utils.diagnosis.history import LENGTH, RETURN, Finding, History, Series, figure, running_median
from cleanrl_utils.diagnosis.returns import had_learned_by

LARGE_KL = 0.15
LARGE_REPLAY_KL = 1.0  # sound runs of ppo_replay.py can stay near 0.6 for their first updates
RUINOUS = 10  # times the limit: one such update at the start is enough
HIGH_RATE = 0.01  # several times any usual step size of Adam, so less evidence is asked for
SMALL_KL = 1e-4
FEWEST_UPDATES = 8
LOW_EXPLAINED_VARIANCE = 0.2
UNTRAINED_EXPLAINED_VARIANCE = 0.9
COLLAPSED = 0.05  # of the first entropy, or of the action's half range
UNFALLEN = 0.95
HEAVY_SAMPLE = 0.1  # of the squared advantages; GAE shares one reward among the steps before it


def _scaled_rate(run: History, factor: float, low: float, high: float) -> str:
    return f"--learning-rate {np.clip(run.number('learning_rate') * factor, low, high):.1g}"


def _usual_kl(run: History) -> str:
    return "From 0.03 to 0.4 is usual." if run.replays else "About 0.01 is usual."


def _kl_limit(run: History) -> float:
    if run.replays:
        return LARGE_REPLAY_KL
    limit = max(LARGE_KL, 3 * run.number("kl_limit"))
    return limit / 5 if run.number("learning_rate") >= HIGH_RATE else limit


def _moved_too_far(run: History) -> str | None:
    """RPO's noise on the mean shows as a large KL divergence whatever the step, so it cannot be judged this way."""
    steps, kl = run.series("losses/approx_kl")
    if not len(kl) or run.number("rpo_alpha"):
        return None
    limit = _kl_limit(run)
    over = (kl > limit).sum()
    if kl[:3].max() < RUINOUS * limit and not (over >= 0.05 * len(kl) and (running_median(kl) > limit).any()):
        return None
    return (
        f"{over} of {len(kl)} updates moved the policy by a KL divergence over {limit:.2g}, and the one at step "
        f"{steps[kl.argmax()]:,.0f} by {figure(kl.max())}. {_usual_kl(run)}"
    )


def _held_by_the_brake(run: History) -> str | None:
    """The brake keeps the KL divergence low, and with it hides a step size that is far too large for the critic."""
    shares = run.values("charts/kl_brake")
    if len(shares) < 5 or run.number("learning_rate") < HIGH_RATE or np.median(shares) > 0.5:
        return None
    return (
        f"the brake has held the actor to {100 * np.median(shares):.2g}% of a learning rate of "
        f"{run.number('learning_rate'):g}, and the critic has no brake."
    )


def steps_too_large(run: History) -> Finding | None:
    if not (evidence := _moved_too_far(run) or _held_by_the_brake(run)):
        return None
    advice = run.advise(
        ("learning_rate", f"Try {_scaled_rate(run, 1 / 3, 0, 1e-3)}."),
        ("update_epochs", "Fewer --update-epochs also shorten an update."),
        ("target_kl", "--target-kl 0.03 ends one early."),
        otherwise="Lower the learning rate.",
    )
    advice += " --kl-limit auto brakes the actor's step." * run.is_off("kl_limit")
    return Finding("steps_too_large", f"The steps are too large: {evidence}", advice)


def steps_too_small(run: History) -> Finding | None:
    kl = run.values("losses/approx_kl")
    if not run.from_start or len(kl) < FEWEST_UPDATES or (largest := running_median(kl).max()) > SMALL_KL:
        return None
    evidence = (
        f"The steps are too small: over {len(kl)} updates, the policy's KL divergence stayed at {figure(largest)} or "
        f"below. {_usual_kl(run)}"
    )
    advice = run.advise(
        ("learning_rate", f"Try {_scaled_rate(run, 10, 3e-4, max(3e-3, run.number('learning_rate')))}."),
        ("clip_coef", "A very low --clip-coef or --max-grad-norm also holds the policy back."),
        otherwise="Raise the learning rate.",
    )
    return Finding("steps_too_small", evidence, advice)


def few_samples_dominate(run: History) -> Finding | None:
    """On a solved task one slip outweighs all else too. So it takes huge rewards, or that it was so from the start."""
    steps, shares = run.series("charts/top_advantage_share")
    sizes = run.series("charts/reward_rms")
    if len(shares) < FEWEST_UPDATES or not len(sizes.values):
        return None
    size = np.interp(steps, *sizes)
    is_heavy = shares > HEAVY_SAMPLE
    usual = np.median(size[~is_heavy]) if not is_heavy.all() else 0.0
    has_outliers = usual > 0 and (is_heavy & (size > 3 * usual)).sum() >= 3
    from_the_start = np.median(shares[:FEWEST_UPDATES]) > 0.5 and not run.config.get("init_from")
    if not has_outliers and not from_the_start:
        return None
    evidence = (
        f"A few samples outweigh all others: in {is_heavy.sum()} of {len(shares)} updates, one held over "
        f"{HEAVY_SAMPLE:.0%} of the squared advantages, and at most {shares.max():.0%}. An update takes a step of "
        "limited length, so a rare and large reward counts for less than it should."
    )
    advice = (
        "If such rewards are a fault of the task, mend it. If they are real, raise --num-envs or --num-steps until "
        "each update sees several, and check the policy with evaluate --episodes 10000."
    )
    return Finding("few_samples_dominate", evidence, advice)


def _has_single_steps(run: History) -> bool:
    """In a bandit the critic has little to explain, and certainty is the aim."""
    lengths = run.values(LENGTH)
    return len(lengths) > 0 and lengths.max() <= 1


def _always_at_its_best(run: History) -> bool:
    """The last episodes all have the best return that was ever seen: the task looks solved."""
    returns = run.values(RETURN)
    return len(returns) > 20 and np.ptp(returns) > 0 and bool(returns[-10:].min() == returns.max())


def critic_explains_nothing(run: History) -> Finding | None:
    explained = run.values("losses/explained_variance")
    if len(explained) < 2 * FEWEST_UPDATES or _has_single_steps(run) or _always_at_its_best(run):
        return None
    late = explained[len(explained) // 2 :]
    usual = {"vf_coef": 0.5, "critic_lr_scale": 1.0}
    low = [flag for flag in usual if flag in run.config and run.number(flag) < usual[flag] / 50]
    # Its best stretch counts: once a task is nearly solved, there is little variance left to explain.
    if running_median(explained).max() > (UNTRAINED_EXPLAINED_VARIANCE if low else LOW_EXPLAINED_VARIANCE):
        return None
    evidence = (
        f"The critic explains nothing: its explained variance over the last {len(late)} updates has a median of "
        f"{np.median(late):.2f}, where 1 is perfect and 0 is no better than a constant."
    )
    if low:
        evidence += " It is hardly trained, and its targets hold its own values, which flatters that figure."
        flags = " ".join(f"--{flag.replace('_', '-')} {usual[flag]:g}" for flag in low)
        return Finding("critic_explains_nothing", evidence, f"Try {flags}.")
    advice = "The observation may lack what the reward depends on: try ppo_qrnn.py, which has memory. " + run.advise(
        ("frame_stack", "--frame-stack 4 shows motion."),
        ("gamma", "A lower --gamma makes returns easier to predict."),
        otherwise="Or use a larger critic.",
    )
    return Finding("critic_explains_nothing", evidence, advice)


def _randomness(run: History) -> tuple[str, Series]:
    """A Gaussian's entropy has no natural zero, so its deviation stands in. Older runs did not log that."""
    if run.replays:  # it steers its entropy, so there is nothing to judge
        return "entropy", Series(np.empty(0), np.empty(0))
    if len((deviation := run.series("charts/policy_std")).values):
        return "noise", deviation
    entropy = run.series("losses/entropy")
    is_gaussian = "init_logstd" in run.config or "continuous" in str(run.config.get("exp_name"))
    return "entropy", Series(np.empty(0), np.empty(0)) if is_gaussian or (entropy.values < 0).any() else entropy


def entropy_collapsed(run: History) -> Finding | None:
    name, (steps, values) = _randomness(run)
    if len(values) < FEWEST_UPDATES or _has_single_steps(run):
        return None
    floor = COLLAPSED * (1.0 if name == "noise" else max(values[0], np.log(2)))
    if run.number("ent_coef") < 0:  # the flag is evidence too
        floor *= 2
    early = steps <= max(run.step, run.number("total_timesteps")) / 2
    below = np.flatnonzero(running_median(values[early]) < floor)
    if not len(below) or np.median(values[below[0] :]) >= floor:
        return None
    first = below[0] + 1
    # Where most states have one plain best action, the entropy can go early and the policy still learn the rest.
    deadline = steps[first] if name == "noise" else run.step
    if run.number("ent_coef") >= 0 and (_always_at_its_best(run) or had_learned_by(run, deadline)):
        return None
    evidence = (
        f"The entropy collapsed: the policy's {name} was down to {figure(values[first])} by step {steps[first]:,.0f}, "
        f"from {figure(values[0])} after the first update. It has stopped exploring."
    )
    if len(saturated := run.values("charts/saturated_actions")) and saturated[-1] > 0.5:
        evidence += f" {saturated[-1]:.0%} of its actions are at their bounds."
    advice = f"Try --ent-coef {max(0.01, 3 * run.number('ent_coef')):g}, or a lower --learning-rate."
    if name == "noise":
        advice += " Start with more noise by --init-logstd 0."
        advice += " --anneal-std keeps the noise from falling early." * run.is_off("anneal_std")
    return Finding("entropy_collapsed", evidence, advice)


def entropy_never_fell(run: History) -> Finding | None:
    name, (_, values) = _randomness(run)
    if not run.ended or len(values) < 2 * FEWEST_UPDATES or run.config.get("init_from") or _always_at_its_best(run):
        return None
    last = np.median(values[-3:])
    if last < UNFALLEN * values[0] or last < 0.2:
        return None
    evidence = (
        f"The entropy never fell: the policy's {name} went from {figure(values[0])} to {figure(last)} over "
        f"{len(values)} updates, so it ends about as random as it began."
    )
    weight = run.number("ent_coef")
    advice = f"Try --ent-coef {min(weight / 10, 0.01):g}." if weight > 0 else "Raise --total-timesteps."
    advice += " --anneal-std makes the noise fall." * (name == "noise" and run.is_off("anneal_std"))
    return Finding("entropy_never_fell", evidence, advice)
