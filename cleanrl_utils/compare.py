"""Compare runs: learning curves, a table of scores, and statistics across environments.

python -m cleanrl_utils.compare --filters 'ppo_continuous_action?tag=old' 'ppo_continuous_action?tag=new'
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cleanrl_utils.base.errors import UsageError, exit_on_error
from cleanrl_utils.base.progress import say
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.results import aggregates, tables
from cleanrl_utils.results.latex import latex_table
from cleanrl_utils.results.local_runs import runs_in
from cleanrl_utils.results.look import LookArgs, check_math
from cleanrl_utils.results.plots import curves_csv, plot
from cleanrl_utils.results.ranking import Ranking
from cleanrl_utils.results.records import Record
from cleanrl_utils.results.reference import read_references
from cleanrl_utils.results.selection import Comparison, build_comparison, choose_groups
from cleanrl_utils.results.settings import Group
from cleanrl_utils.results.summary_plots import plot_intervals, plot_profiles
from cleanrl_utils.results.targets import read_targets
from cleanrl_utils.results.wandb_runs import wandb_runs

CSV_ENDINGS = (".csv", "-aggregates.csv", "-intervals.csv", "-curves.csv")


@dataclass(kw_only=True)
class Args(LookArgs):
    """Compare runs. With no flags, it compares whatever is in the folder `runs`."""

    filters: tuple[str, ...] = ()  # one for each curve: 'exp_name?tag=a&any_config_key=value&cl=Label'
    env_ids: tuple[str, ...] = ()  # environments to show; by default all that were run
    metric: str = "charts/episodic_return"  # the TensorBoard tag to compare
    output_filename: str = "compare.png"  # .png, .svg or .pdf; the other files are named after it
    runs_dir: tuple[str, ...] = ()  # folders to search; by default runs, or none if W&B is read
    wandb_entity: str | None = None  # read this W&B team's runs
    wandb_project_name: str | None = None  # read this W&B project; by default cleanRL
    reference: str | None = None  # CSV file of published scores to show beside ours
    include_unfinished: bool = False  # also average unfinished, failed and shorter runs
    ignore: tuple[str, ...] = ()  # config keys, `code` or `env_code`, in which the runs of one curve may differ
    rank_by: Literal["auto", "training", "evaluation"] = "auto"  # auto is the training score, unless some is stale
    target_scores: tuple[str, ...] = ()  # ENV=LOW,HIGH for each: the aggregates' 0 and 1; by default worst and best
    scan_history: bool = True  # accepted for CleanRL's sake: the whole history is always read


def read_records(args: Args, notes: list[str]) -> list[Record]:
    use_wandb = args.wandb_entity or args.wandb_project_name
    folders = list(dict.fromkeys(args.runs_dir or ([] if use_wandb else ["runs"])))
    records = wandb_runs(args.wandb_entity, args.wandb_project_name or "cleanRL") if use_wandb else []
    records += runs_in(folders, notes)
    if not records:
        problem = f"there are no runs in {', '.join(folders) or 'that W&B project'}. Train something first."
        raise UsageError("\n".join([problem, *notes]))
    return records


def _beside(output: Path, ending: str) -> Path:
    return output.with_name(output.stem + ending)


def _output_path(args: Args) -> Path:
    output = Path(args.output_filename).expanduser()
    if not output.name or output.suffix.lower() not in ("", ".png", ".svg", ".pdf"):
        raise UsageError(f"--output-filename must end in .png, .svg or .pdf, not {output.suffix or output}.")
    written = [_beside(output, ending).resolve() for ending in CSV_ENDINGS]
    if args.reference and Path(args.reference).expanduser().resolve() in written:
        raise UsageError(f"the table would overwrite {args.reference}. Choose another --output-filename.")
    return output if output.suffix else output.with_suffix(".png")


def _relabelled(groups: list[Group], labels: tuple[str, ...], notes: list[str]) -> list[Group]:
    if not labels:
        return groups
    if len(labels) != len(groups) or len(set(labels)) < len(labels):
        curves = "".join(f"\n  {label}" for label, _ in groups)
        raise UsageError(f"--labels needs {len(groups)} different labels, for these curves in this order:{curves}")
    notes.append("Labels: " + "; ".join(f"{new} is {old}" for new, (old, _) in zip(labels, groups)) + ".")
    return [(label, runs) for label, (_, runs) in zip(labels, groups)]


def _build(args: Args, notes: list[str]) -> Comparison:
    groups = choose_groups(read_records(args, notes), args.filters, args.env_ids, args.ignore, notes)
    groups = _relabelled(groups, args.labels, notes)
    comparison = build_comparison(groups, args.env_ids, args.metric, args.include_unfinished, notes)
    comparison.targets = read_targets(args.target_scores, comparison.env_ids)
    if args.titles and len(args.titles) != len(comparison.env_ids):
        raise UsageError(f"--titles needs one for each of these, in this order: {', '.join(comparison.env_ids)}.")
    if args.math:
        check_math([*comparison.labels, *(args.titles or comparison.env_ids), args.xlabel or "", args.ylabel or ""])
    if args.band == "ci" and min(map(len, comparison.cells.values())) < aggregates.FEWEST_RUNS:
        notes.append(f"Curves of under {aggregates.FEWEST_RUNS} seeds have no band: too few seeds for an interval.")
    return comparison


def compare(args: Args) -> Comparison:
    output = _output_path(args)
    references = read_references(args.reference) if args.reference else []
    notes: list[str] = []
    comparison = _build(args, notes)
    references = [reference for reference in references if reference.env_id in comparison.env_ids]
    if args.reference and not references:
        notes.append(f"{args.reference} has no score for these environments.")
    ranking = Ranking(comparison, args.rank_by, notes)

    published = [tables.reference_table(references)] if references else []
    shown = [tables.score_table(comparison), *published, *ranking.tables()]
    for table in shown:
        tables.print_table(table)
    for note in notes:
        say(note)

    texts = {
        _beside(output, ".md"): tables.to_markdown(shown, notes),
        _beside(output, ".csv"): tables.scores_csv(comparison, references),
        _beside(output, "-aggregates.csv"): ranking.aggregates_csv(),
        _beside(output, "-intervals.csv"): ranking.intervals_csv(),
        _beside(output, "-curves.csv"): curves_csv(comparison, args),
        _beside(output, "-table.tex"): latex_table(comparison, ranking, args),
    }
    figures = {name: _beside(output, f"-{name}{output.suffix}") for name in ("time", "intervals", "profile")}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            path.write_bytes(text.encode())
        plot(comparison, output, "steps", references, args)
        plot(comparison, figures["time"], "seconds", references, args)
        plot_intervals(ranking, figures["intervals"], args)
        plot_profiles(ranking, figures["profile"], args)
    except OSError as error:
        problem = f"cannot write {error.filename}: {error.strerror}"
        raise UsageError(f"{problem}. Choose another --output-filename.") from None
    say(f"Wrote {', '.join(map(str, [output, *figures.values(), *texts]))}")
    return comparison


if __name__ == "__main__":
    with exit_on_error():
        compare(parse_flags(Args))
