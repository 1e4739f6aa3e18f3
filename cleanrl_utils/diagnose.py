"""Say what is wrong with a run, from its logs: each finding with its evidence, and the flag to try.

python -m cleanrl_utils.diagnose RUN_DIR --json
"""

import json
import shutil
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from cleanrl_utils.base.errors import UsageError, exit_on_error, warn
from cleanrl_utils.base.progress import say
from cleanrl_utils.config.flags import Positional, parse_flags
from cleanrl_utils.diagnosis.checks import find
from cleanrl_utils.diagnosis.history import RETURN, Finding, History, Series, figure
from cleanrl_utils.diagnosis.returns import stretches
from cleanrl_utils.diagnosis.updates import FEWEST_UPDATES
from cleanrl_utils.results.local_runs import local_runs, read_run
from cleanrl_utils.store.events import event_files

# What the overview shows, from the start of the run to its end: a tag, its name, and whether it is a share.
GAUGES = [
    ("losses/approx_kl", "KL divergence of an update", False),
    ("losses/explained_variance", "explained variance", False),
    ("losses/entropy", "entropy", False),
    ("charts/policy_std", "deviation of the noise", False),
    ("losses/grad_norm", "gradient norm", False),
    ("charts/saturated_actions", "actions at their bounds", True),
    ("charts/reward_rms", "rewards' root mean square", False),
    ("charts/simulator_share", "time in the simulator", True),
]


@dataclass(kw_only=True)
class Args:
    """Say what is wrong with a run, finished or not."""

    run_dir: Positional[str]  # a run folder: ours, or upstream CleanRL's
    json: bool = False  # print {"findings": [{"id", "evidence", "advice"}]} and nothing else


def _run_folder(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        raise UsageError(f"there is no {name}. Give a run folder, such as one of those in runs.")
    folder = path if path.is_dir() else path.parent
    if not event_files(folder):
        inside = local_runs(folder, []) if path.is_dir() else []
        newest = f" The newest in it is {max(inside, key=lambda run: run.created).name}." if inside else ""
        raise UsageError(f"{folder} has no TensorBoard file. Give the folder of one run.{newest}")
    return folder


def read_history(run_dir: str) -> History:
    folder = _run_folder(run_dir)
    record = read_run(folder, folder)
    if record is None:
        raise UsageError(f"nothing in {folder} names its environment and flags. It needs its config.json.")
    read = cache(lambda tag: Series(*record.columns(tag)[::2]))
    # The summary is written with a checkpoint, so a run in progress is further on than it says.
    step = int(max([record.steps, *read("charts/SPS").steps[-1:]]))
    summary = record.summary | {"status": record.status}
    return History(record.config, read, step, len(read(RETURN).values), record.status == "finished", summary=summary)


def overview(run: History) -> list[str]:
    lines = [f"{run.config['exp_name']} on {run.config['env_id']}: {run.summary['status']} at step {run.step:,}."]
    rows = [("", "first tenth", "last tenth")]
    if course := stretches(run):
        rows.append(("return", figure(course[0].mean), figure(course[-1].mean)))
    for tag, name, is_share in GAUGES:
        if len(values := run.values(tag)):
            count = max(1, len(values) // 10)
            ends = np.median(values[:count]), np.median(values[-count:])
            first, last = (f"{value:.0%}" if is_share else figure(value) for value in ends)
            rows.append((name, first, last))
    return lines + [f"  {name:28}{first:>12}{last:>12}" for name, first, last in rows if len(rows) > 1]


def describe(finding: Finding) -> str:
    width = min(110, shutil.get_terminal_size((110, 0)).columns)
    wrapper = textwrap.TextWrapper(width, "  ", "  ", break_on_hyphens=False, break_long_words=False)
    return "\n".join(["", finding.id, wrapper.fill(finding.evidence), wrapper.fill(finding.advice)])


def main(args: Args) -> None:
    run = read_history(args.run_dir)
    findings = find(run)
    if args.json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}))
    else:
        say("\n".join([*overview(run), *(map(describe, findings) if findings else ["", "No findings."])]))
    if (updates := len(run.values("losses/approx_kl"))) < 2 * FEWEST_UPDATES:
        warn(f"The run has logged {updates} updates, and some checks need {2 * FEWEST_UPDATES}.")


if __name__ == "__main__":
    with exit_on_error():
        main(parse_flags(Args))
