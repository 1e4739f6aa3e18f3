"""Write the manual's tables and plots from benchmark/results.

python benchmark/report.py

In a page, whatever stands between `<!-- KIND STUDY -->` or `<!-- speed KIND KEY -->` and `<!-- end -->` is replaced.
The kinds for a study are scores, effects, worth, mean and race. `<!-- headline figures -->` is the README's table,
`<!-- ranks two-ranks -->` that of timing/two_ranks.py, and `<!-- turns camera-speed -->` that of timing/camera.py.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean, median, stdev

import numpy as np
from studies import CHOICES, NOT_ON_DEFAULTS, STUDIES, TUNED_ON, TUNING, UNBRAKED, findings
from studies.replay import BESIDE_SAC, BY_THE_CLOCK
from studies.runner import BENCHMARK, Row, key_of, read_rows
from timing import rounds as speed
from timing import two_ranks

from cleanrl_utils.base.files import read_json
from cleanrl_utils.results.look import LookArgs
from cleanrl_utils.results.plots import plot
from cleanrl_utils.results.records import Curve
from cleanrl_utils.results.selection import Comparison
from cleanrl_utils.results.tables import Table, markdown_table, plus_minus

DOCS, RESULTS = BENCHMARK.parent / "docs", BENCHMARK / "results"
BLOCK = re.compile(
    r"(<!-- (scores|effects|worth|mean|race|speed|ranks|turns|headline) (.+?) -->\n).*?(<!-- end -->)", re.DOTALL
)


def best_published(env_id: str, steps: int) -> str:
    """CleanRL's best published PPO score on this task, or failing that on its -v4, at this number of steps."""
    rows = read_rows(BENCHMARK / "reference_scores.csv")
    for name in (env_id, env_id.replace("-v5", "-v4")):
        same = [row for row in rows if row["env_id"] == name and int(row["steps"]) == steps]
        if scores := [float(row["score"]) for row in same if row["source"].startswith("cleanrl")]:
            return f"{max(scores):.0f}" + " (on v4)" * (name != env_id)
    return ""


def published_sac(name: str) -> dict[str, float]:
    """SAC's evaluation return on each of the study's tasks, at its number of steps."""
    study, rows = STUDIES[name], read_rows(BENCHMARK / "sac_scores.csv")
    scores = {row["env_id"]: float(row["score"]) for row in rows if int(row["steps"]) == study.steps}
    return {env_id: scores[env_id] for env_id in study.env_ids}


def _comparisons(name: str, env_id: str) -> dict[str, str]:
    """What others score on this task, by column heading."""
    if name in BESIDE_SAC:
        main = [row for row in read_rows(RESULTS / f"{BESIDE_SAC[name]}.csv") if row["env_id"] == env_id]
        sac = published_sac(name)[env_id]
        return {"main script's evaluation": _spread(main, "eval_return"), "SAC's evaluation": f"{sac:.0f}"}
    chance = {row["env_id"]: row["score"] for row in read_rows(RESULTS / "random.csv")}
    return {"random policy": chance.get(env_id, ""), "CleanRL, best": best_published(env_id, STUDIES[name].steps)}


def _spread(rows: list[Row], column: str) -> str:
    values = [float(row[column]) for row in rows if row[column]]
    return plus_minus(fmean(values), stdev(values) if len(values) > 1 else None) if values else ""


def _stopped(row: Row) -> str:
    return " (stopped)" * (row["status"] != "finished")


def _made_by(name: str) -> str:
    pinned = f", which adds `{NOT_ON_DEFAULTS[name]}` to the defaults" if name in NOT_ON_DEFAULTS else ""
    return f"Made by `python benchmark/study.py --names {name}`{pinned}.\n"


def scores_block(name: str) -> str:
    study, results = STUDIES[name], read_rows(RESULTS / f"{name}.csv")
    if not results:
        return f"Not run yet. To run it: `python benchmark/study.py --names {name}`\n"
    if name in TUNING:  # only the training return, so the arms fit side by side
        scores = defaultdict(list)
        for row in results:
            scores[row["env_id"], row["label"]].append(_spread([row], "train_return") + _stopped(row))
        cells = [[env_id, *(", ".join(scores[env_id, label]) for label in study.arms)] for env_id in study.env_ids]
        return f"{markdown_table(Table(name, ['environment', *study.arms], cells))}\n{_made_by(name)}"
    picture = f"![Learning curves](figures/{name}.png)"
    if name in BY_THE_CLOCK:
        table = markdown_table(findings.clock_table(results, study.env_ids, list(study.arms)))
        return f"{table}\n{picture}\n\n{_made_by(name)}"
    header = ["environment", "setting", "steps", "seeds", "training return", "each seed", "evaluation"]
    header += ["evaluation success", *_comparisons(name, study.env_ids[0])]
    rows = []
    for env_id in study.env_ids:
        for label in study.arms:
            runs = [row for row in results if (row["env_id"], row["label"]) == (env_id, label)]
            steps = " and ".join(sorted({f"{int(run['steps']):,}{_stopped(run)}" for run in runs}))
            if steps.count(" and ") > 1 and "stopped" not in steps:  # a peer's log ends with its last episode
                steps = " to ".join(f"{pick(int(run['steps']) for run in runs):,}" for pick in (min, max))
            each = ", ".join(f"{float(run['train_return']):.4g}" for run in runs) if len(runs) > 1 else ""
            figures = _spread(runs, "train_return") or "not run", each, _spread(runs, "eval_return")
            successes = ", ".join(f"{float(rate):.0%}" for run in runs if (rate := run.get("eval_success_rate")))
            others = successes, *_comparisons(name, env_id).values()
            rows.append([env_id, label, steps, f"{len(runs)} of {study.seeds}", *figures, *others])
    keep = [i for i in range(len(header)) if any(row[i] for row in rows) and (i != 1 or len(study.arms) > 1)]
    table = markdown_table(Table(name, [header[i] for i in keep], [[row[i] for i in keep] for row in rows]))
    return f"{table}\n{picture}\n\n{_made_by(name)}"


def effects_block(name: str) -> str:
    rows, choices = read_rows(RESULTS / f"{name}.csv"), [choice[0] for choice in CHOICES]
    table = markdown_table(findings.effects_table(rows, STUDIES[name].env_ids, choices))
    return f"{table}\n{_made_by(name)}"


def worth_block(name: str) -> str:
    table = findings.worth_table(read_rows(RESULTS / f"{name}.csv"), list(STUDIES[name].arms))
    return markdown_table(table) if table.rows else ""


def published_suite(name: str) -> dict[str, float]:
    """The one published set of CleanRL's runs that has every task."""
    study = STUDIES[name]
    return {
        row["env_id"]: float(row["score"])
        for row in read_rows(BENCHMARK / "reference_scores.csv")
        if row["env_id"] in study.env_ids and int(row["steps"]) == study.steps and "v1.0.0-13" in row["source"]
    }


def mean_block(name: str) -> str:
    """Studies that stand beside SAC can be named together, for one mean over all of their tasks."""
    parts = name.split()
    rows = [row for part in parts for row in read_rows(RESULTS / f"{part}.csv")]
    if not rows:
        return ""
    if parts[0] in BESIDE_SAC:
        sac = {env_id: score for part in parts for env_id, score in published_sac(part).items()}
        return findings.suite_mean(rows, sac, "SAC", "eval_return")
    published = published_suite(name)
    untuned = [row for row in rows if row["env_id"] not in TUNED_ON]
    return (
        findings.suite_mean(rows, published) + f"\n**Never used in tuning.** {findings.suite_mean(untuned, published)}"
    )


def _race(name: str) -> Table:
    rows, curves = read_rows(RESULTS / f"{name}.csv"), read_rows(RESULTS / f"{name}-curves.csv")
    ours = [label for label in STUDIES[name].arms if label.startswith("defaults")]
    return findings.race_table(rows, curves, "Stable-Baselines3", ours)


def race_block(name: str) -> str:
    return markdown_table(_race(name))


def draw(name: str) -> None:
    points, cells = defaultdict(list), defaultdict(list)
    for row in read_rows(RESULTS / f"{name}-curves.csv"):
        points[key_of(row)].append([float(row[column]) for column in ("step", "seconds", "return")])
    for (label, env_id, _), rows in points.items():
        cells[env_id, label].append(Curve(rows[-1][2], *np.array(rows).T))
    if env_ids := [env_id for env_id in STUDIES[name].env_ids if any(key[0] == env_id for key in cells)]:
        (DOCS / "figures").mkdir(exist_ok=True)
        comparison = Comparison(list(STUDIES[name].arms), env_ids, dict(cells), "training return")
        plot(
            comparison, DOCS / "figures" / f"{name}.png", "seconds" if name in BY_THE_CLOCK else "steps", [], LookArgs()
        )


def speed_block(request: str) -> str:
    """`ratios LINE_UP` sets its environments side by side; `speeds KEY` and `phases KEY` show one measurement."""
    kind, _, key = request.partition(" ")
    measured = {name: entry["contenders"] for name, entry in read_json(RESULTS / "speed.json").items()}
    if kind != "ratios":
        return markdown_table({"speeds": speed.speed_table, "phases": speed.phase_table}[kind](measured[key]))
    columns = {name.split()[1]: speed.ratios(result) for name, result in measured.items() if name.split()[0] == key}
    if not columns:
        return f"Not run yet. To run it: `python benchmark/speed.py --line-up {key}`\n"
    rows = [
        [name, *(f"{median(c[name]):.2f} ({min(c[name]):.2f} to {max(c[name]):.2f})" for c in columns.values())]
        for name in next(iter(columns.values()))
    ]
    return markdown_table(Table(key, ["ratio of speeds", *columns], rows))


def turns_block(name: str) -> str:
    """What benchmark/camera_speed.py measured."""
    result = read_json(RESULTS / f"{name}.json")
    speeds, peaks, ratio = result["steps_per_second"], result["peak_gigabytes"], result["ratio"]
    rows = [[label, f"{speed:,}", f"{peaks[label]:.2f}"] for label, speed in speeds.items()]
    table = markdown_table(Table(name, [result["env_id"], "steps a processor second", "peak memory, GB"], rows))
    return (
        f"{table}\nThe median ratio is **{ratio['median']:.2f}**, from {ratio['min']:.2f} to {ratio['max']:.2f} "
        "over the turns. Made by `python benchmark/camera_speed.py`.\n"
    )


def ranks_block(name: str) -> str:
    rows = read_rows(RESULTS / f"{name}.csv")
    if not rows:
        return "Not run yet.\n"
    return f"{markdown_table(two_ranks.table(rows))}\nMeasured on: {rows[0]['processor']}.\n"


def headline_block(_: str) -> str:
    def returns(name: str, label: str, *env_ids: str) -> list[float]:
        rows = read_rows(RESULTS / f"{name}.csv")
        return [float(row["train_return"]) for row in rows if row["label"] == label and row["env_id"] in env_ids]

    def mark(name: str) -> str:
        return " †" * (name in NOT_ON_DEFAULTS)

    def score(name: str, env_id: str) -> str:
        seeds = returns(name, "defaults", env_id)
        return f"{fmean(seeds):,.0f} ({len(seeds)} seeds, {min(seeds):,.0f} to {max(seeds):,.0f}){mark(name)}"

    theirs = f"{fmean(returns('quick', 'CleanRL config', 'Pendulum-v1')):,.0f} with CleanRL's settings"
    rows = [["[Pendulum-v1](docs/pendulum.md), 200,000 steps", score("quick", "Pendulum-v1"), theirs]]
    for env_id in ("HalfCheetah-v4", "Walker2d-v4", "Hopper-v4", "Humanoid-v4"):
        theirs = f"{float(best_published(env_id, 1_000_000)):,.0f}, CleanRL's best published"
        rows.append([f"[{env_id}](docs/results.md#mujoco), 1M steps", score("mujoco", env_id), theirs])
    published = published_suite("dm-suite")
    untuned = [env_id for env_id in published if env_id not in TUNED_ON]
    for what, ids in (("tasks, 1M steps, one seed", published), ("of them never used in tuning", untuned)):
        ours = f"{fmean(returns('dm-suite', 'defaults', *ids)):.0f}{mark('dm-suite')}"
        theirs = f"{fmean(published[env_id] for env_id in ids):.0f}, CleanRL's published mean"
        rows.append([f"[dm_control](docs/results.md#dm_control), mean of {len(ids)} {what}", ours, theirs])
    peer, warm, first = (row[3] for row in _race("baselines").rows)
    what = "[Time to Stable-Baselines3's final return](docs/speed.md) on HalfCheetah-v4"
    ours = f"{float(warm):.0f} seconds on one core; {float(first):.0f} on a machine's first run, on two"
    rows.append([what, ours + mark("baselines"), f"{float(peer):.0f} seconds for Stable-Baselines3"])
    ratios = speed.ratios(read_json(RESULTS / "speed.json")["peers HalfCheetah-v4"]["contenders"])
    equal = [f"{median(ratios[f'ours, equal / {name}, equal']):.1f} times {name}" for name in ("SB3", "SBX", "TorchRL")]
    ours = f"{median(ratios['ours / SB3']):.0f} times Stable-Baselines3's defaults"
    what = "[Steps a second](docs/speed.md) on HalfCheetah-v4, one core"
    rows.append([what, ours, f"at equal settings {', '.join(equal)}"])
    table = "".join(f"| {' | '.join(row)} |\n" for row in [["What", "Ours", "For comparison"], ["---"] * 3, *rows])
    note = f"\n† Not from untouched defaults: measured with `{UNBRAKED}`.\n"
    return table + note * ("†" in table)


def filled(page: str) -> str:
    blocks: dict[str, Callable[[str], str]] = {
        "scores": scores_block,
        "effects": effects_block,
        "worth": worth_block,
        "mean": mean_block,
        "race": race_block,
        "speed": speed_block,
        "turns": turns_block,
        "ranks": ranks_block,
        "headline": headline_block,
    }
    return BLOCK.sub(lambda match: f"{match[1]}\n{blocks[match[2]](match[3])}\n{match[4]}", page)


def command() -> None:
    for path in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
    for study_name in STUDIES.keys() - TUNING:
        draw(study_name)
