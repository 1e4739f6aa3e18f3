"""Every check, with causes before their symptoms."""

from collections.abc import Callable, Sequence

from cleanrl_utils.diagnosis import returns, task, updates
from cleanrl_utils.diagnosis.history import Finding, History

Check = Callable[[History], Finding | None]


def run_failed(run: History) -> Finding | None:
    if run.summary.get("status") != "failed":
        return None
    advice = "Its console output names the error. If the loss became NaN, lower --learning-rate."
    return Finding("run_failed", f"The run failed after step {run.step:,}.", advice)


# These need only what is logged with each update, and mean that the rest of the run is probably wasted.
URGENT: list[Check] = [
    task.no_reward,
    task.no_episode_ended,
    task.unscaled_rewards,
    updates.steps_too_large,
    updates.steps_too_small,
]
CHECKS: list[Check] = [
    run_failed,
    task.constant_return,
    *URGENT,
    updates.few_samples_dominate,
    returns.saturated_actions,
    updates.critic_explains_nothing,
    updates.entropy_collapsed,
    updates.entropy_never_fell,
    returns.only_stays_alive,
    returns.return_fell,
    returns.still_rising,
    returns.evaluation_below_training,
]
# A finding is left out where one of these explains it, since its own advice would mislead.
NO_SIGNAL = {"no_reward", "constant_return"}
EXPLAINED_BY = {
    "steps_too_small": NO_SIGNAL,
    "few_samples_dominate": NO_SIGNAL,
    "saturated_actions": NO_SIGNAL,
    "critic_explains_nothing": {*NO_SIGNAL, "unscaled_rewards", "steps_too_small", "few_samples_dominate"},
    "entropy_never_fell": {*NO_SIGNAL, "steps_too_small"},
}


def find(run: History, checks: Sequence[Check] = CHECKS) -> list[Finding]:
    findings = [finding for check in checks if (finding := check(run))]
    ids = {finding.id for finding in findings}
    return [finding for finding in findings if not ids & EXPLAINED_BY.get(finding.id, set())]
