"""Write the manual's tables and plots from benchmark/results.

python benchmark/report.py

In a page, whatever stands between `<!-- KIND NAME -->` and `<!-- end -->` is replaced: BLOCKS lists the kinds.
Where results are absent, their table is left out, and the page gives the command that measures them.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, median

import numpy as np
import robots
import speed
import survey
from studies import BESIDE_SAC, BY_THE_CLOCK, SAC_SCORES, STUDIES, findings
from studies.rows import BENCHMARK, RESULTS, Row, key_of, read_rows
from studies.tasks import MAIN_TUNED_ON, PANEL, REPLAY_TUNED_ON
from timing import commands, median_and_range, two_ranks

from cleanrl_utils.base.files import read_json
from cleanrl_utils.results.look import LookArgs
from cleanrl_utils.results.plots import plot
from cleanrl_utils.results.records import Curve
from cleanrl_utils.results.selection import Comparison
from cleanrl_utils.results.tables import Table, markdown_table, plus_minus, spread_of

DOCS = BENCHMARK.parent / "docs"


def not_measured(command: str) -> str:
    return f"Not measured for this version. To measure it: `python benchmark/{command}`\n"


def study_command(name: str) -> str:
    return f"study.py --names {name} --afresh"


def results_of(name: str) -> list[Row]:
    """Nothing, unless our own script has been run. A stopped run counts only where no seed beside it has finished."""
    rows = read_rows(RESULTS / f"{name}.csv")
    if next(iter(STUDIES[name].arms)) not in {row["label"] for row in rows}:
        return []
    finished = {(row["label"], row["env_id"]) for row in rows if row["status"] == "finished"}
    return [row for row in rows if row["status"] == "finished" or (row["label"], row["env_id"]) not in finished]


def cleanrl_scores(env_id: str, steps: int, source: str = "") -> list[float]:
    """Those of CleanRL's published sets of PPO runs that have this task and this number of steps."""
    rows = read_rows(BENCHMARK / "reference_scores.csv")
    same = [row for row in rows if row["env_id"] == env_id and int(row["steps"]) == steps]
    return [float(row["score"]) for row in same if row["source"].startswith("cleanrl ") and source in row["source"]]


def spread(rows: Sequence[Row], column: str) -> str:
    values = [float(row[column]) for row in rows if row[column]]
    return plus_minus(*spread_of(values)) if values else ""


def others_scores(name: str, env_id: str) -> dict[str, str]:
    if name in BESIDE_SAC:
        main = [row for row in results_of(BESIDE_SAC[name]) if row["env_id"] == env_id]
        return {"main script's evaluation": spread(main, "eval_return"), "SAC's": f"{SAC_SCORES[env_id]:.0f}"}
    chance = {row["env_id"]: row["score"] for row in read_rows(RESULTS / "random.csv")}
    published = cleanrl_scores(env_id, STUDIES[name].steps)
    return {"random policy": chance.get(env_id, ""), "CleanRL, best": f"{max(published):.0f}" if published else ""}


def own_scores(runs: Sequence[Row]) -> dict[str, str]:
    fewest, most = (pick(int(run["steps"]) for run in runs) for pick in (min, max))
    steps = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    return {
        "steps": steps + " (stopped)" * (runs[0]["status"] != "finished"),
        "seeds": str(len(runs)),
        "training return": spread(runs, "train_return"),
        "each seed": ", ".join(f"{float(run['train_return']):.4g}" for run in runs) if len(runs) > 1 else "",
        "evaluation": spread(runs, "eval_return"),
        "success": ", ".join(f"{float(rate):.0%}" for run in runs if (rate := run.get("eval_success_rate"))),
    }


def score_table(name: str, results: Sequence[Row]) -> Table:
    """Without the rows that have no run, and the columns that say nothing."""
    study = STUDIES[name]
    rows = []
    for env_id in study.env_ids:
        for label in study.arms:
            if runs := [row for row in results if (row["env_id"], row["label"]) == (env_id, label)]:
                setting = label if len(study.arms) > 1 else ""
                rows.append({"task": env_id, "setting": setting} | own_scores(runs) | others_scores(name, env_id))
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    return Table(name, header, [[row[column] for column in header] for row in rows])


def scores_block(name: str) -> str:
    study, results = STUDIES[name], results_of(name)
    if not results:
        return not_measured(study_command(name))
    by_the_clock = name in BY_THE_CLOCK
    table = findings.clock_table(results, study.env_ids, [*study.arms]) if by_the_clock else score_table(name, results)
    picture = f"![Learning curves](figures/{name}.png)"
    return f"{markdown_table(table)}\n{picture}\n\nMade by `python benchmark/{study_command(name)}`.\n"


def suite_means(name: str) -> dict[str, findings.Means]:
    """Against SAC's evaluations, or against the one published set of CleanRL's runs that has every task."""
    study = STUDIES[name]
    if name in BESIDE_SAC:
        published, column, tuned_on = SAC_SCORES, "eval_return", REPLAY_TUNED_ON
    else:
        published = {env_id: cleanrl_scores(env_id, study.steps, "v1.0.0-13")[0] for env_id in study.env_ids}
        column, tuned_on = "train_return", MAIN_TUNED_ON
    held_out = {env_id: score for env_id, score in published.items() if env_id not in tuned_on}
    suites = {"all tasks": published, "tasks not tuned on": held_out}
    means = {label: findings.suite_means(results_of(name), scores, column) for label, scores in suites.items()}
    return {label: each for label, each in means.items() if each}


def mean_block(name: str) -> str:
    rows = [
        [label, str(means.tasks), f"{means.ours:.0f}", f"{means.theirs:.0f}", str(means.wins)]
        for label, means in suite_means(name).items()
    ]
    header = [
        "mean over",
        "tasks",
        "ours",
        "SAC's" if name in BESIDE_SAC else "CleanRL's",
        "tasks where ours is higher",
    ]
    return markdown_table(Table(name, header, rows)) if rows else ""


def race(name: str) -> Table:
    curves = read_rows(RESULTS / f"{name}-curves.csv")
    return findings.race_table(results_of(name), curves, "Stable-Baselines3", ["defaults"])


def race_block(name: str) -> str:
    table = race(name)
    return markdown_table(table) if table.rows else not_measured(study_command(name))


def training_block(_: str) -> str:
    """Every ratio of the survey's line-ups, with the peak memory of both sides."""
    stored, rows = read_json(RESULTS / "speed.json"), []
    entries = [(name, env_id) for name, env_ids in survey.TRAINING.items() for env_id in env_ids]
    for name, env_id in entries:
        result = stored.get(f"{name} {env_id}", {}).get("contenders", {})
        for pair, rounds in speed.ratios(result).items():
            sides = [result[side][-1]["megabytes"] for side in pair.split(" / ") if side in result]
            memory = " / ".join(f"{megabytes:.0f}" for megabytes in sides) if len(sides) == 2 else ""
            rows.append([name, env_id, pair, median_and_range(rounds), memory])
    if not rows:
        return not_measured("survey.py")
    table = markdown_table(Table("training", ["line-up", "task", "contenders", "ratio of speeds", "peak MB"], rows))
    return f"{table}\nMeasured on {next(iter(stored.values()))['processor']}.\n"


def commands_block(name: str) -> str:
    rows = read_rows(RESULTS / f"{name}.csv")
    return markdown_table(commands.table(rows)) if rows else not_measured("survey.py --parts commands")


def ranks_block(name: str) -> str:
    rows = read_rows(RESULTS / f"{name}.csv")
    if not rows:
        return not_measured("timing/two_ranks.py")
    return f"{markdown_table(two_ranks.table(rows))}\nMeasured on {rows[0]['processor']}.\n"


def robots_block(name: str) -> str:
    rows = read_rows(RESULTS / f"{name}.csv")
    made = "Made by `python benchmark/robots.py`."
    return f"{markdown_table(robots.table(rows))}\n{made}\n" if rows else not_measured("robots.py")


def panel_block(_: str) -> str:
    rows = [[env_id, f"{task.steps:,}", f"{task.good_score:,}"] for env_id, task in PANEL.items()]
    return markdown_table(Table("panel", ["task", "steps", "good score"], rows))


def headline_scores() -> list[list[str]]:
    rows = []
    for name in ("pendulum", "mujoco"):
        study = STUDIES[name]
        finished = [row for row in results_of(name) if row["status"] == "finished"]
        for env_id in study.env_ids:
            if seeds := [float(row["train_return"]) for row in finished if row["env_id"] == env_id]:
                each = f"{len(seeds)} seeds, {min(seeds):,.0f} to {max(seeds):,.0f}" if len(seeds) > 1 else "one seed"
                ours = f"{fmean(seeds):,.0f} ({each})"
                published = cleanrl_scores(env_id, study.steps)
                theirs = f"{max(published):,.0f}, CleanRL's best published" if published else ""
                rows.append([f"[{env_id}](docs/results.md#{name}), {study.steps:,} steps", ours, theirs])
    suites = {
        "dm-suite": ("[dm_control](docs/results.md#dm_control)", "CleanRL's published mean"),
        "replay-dm": ("[`ppo_replay.py`'s evaluation on dm_control](docs/replay.md#scores)", "SAC's published mean"),
    }
    for name, (link, peer) in suites.items():
        if (means := suite_means(name).get("all tasks")) and means.tasks == len(STUDIES[name].env_ids):
            what = f"{link}, {means.tasks} tasks, {STUDIES[name].steps:,} steps"
            rows.append([what, f"{means.ours:.0f} (one seed)", f"{means.theirs:.0f}, {peer}"])
    return rows


def headline_speeds() -> list[list[str]]:
    entry = read_json(RESULTS / "speed.json").get("peers HalfCheetah-v4")
    ratios = {name: median(rounds) for name, rounds in speed.ratios(entry["contenders"] if entry else {}).items()}
    if "ours / SB3" not in ratios:
        return []
    pairs = {peer: f"ours, equal / {peer}, equal" for peer in ("SB3", "SBX", "TorchRL")}
    equal = ", ".join(f"{ratios[pair]:.1f} times {peer}" for peer, pair in pairs.items() if pair in ratios)
    ours = f"{ratios['ours / SB3']:.1f} times Stable-Baselines3's defaults"
    return [
        ["[Steps a second](docs/speed.md) on HalfCheetah-v4, one core", ours, equal and f"at equal settings {equal}"]
    ]


def headline_block(_: str) -> str:
    rows = headline_scores() + headline_speeds()
    if not rows:
        return not_measured(study_command("pendulum mujoco"))
    lines = [["What", "Ours", "For comparison"], ["---"] * 3, *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


BLOCKS: dict[str, Callable[[str], str]] = {
    "scores": scores_block,
    "mean": mean_block,
    "race": race_block,
    "training": training_block,
    "timed": commands_block,
    "ranks": ranks_block,
    "panel": panel_block,
    "robots": robots_block,
    "headline": headline_block,
}
BLOCK = re.compile(rf"(<!-- ({'|'.join(BLOCKS)}) (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        text = BLOCKS[match[2]](match[3])
        return match[1] + (text and f"\n{text}\n") + match[4]

    return BLOCK.sub(fill, page)


def draw(name: str) -> None:
    path = DOCS / "figures" / f"{name}.png"
    shown = {key_of(row) for row in results_of(name)}
    points, cells = defaultdict(list), defaultdict(list)
    for row in read_rows(RESULTS / f"{name}-curves.csv"):
        if key_of(row) in shown:
            points[key_of(row)].append([float(row[column]) for column in ("step", "seconds", "return")])
    for (label, env_id, _), rows in points.items():
        cells[env_id, label].append(Curve(rows[-1][2], *np.array(rows).T))
    if env_ids := [env_id for env_id in STUDIES[name].env_ids if any(key[0] == env_id for key in cells)]:
        comparison = Comparison(list(STUDIES[name].arms), env_ids, dict(cells), "training return")
        plot(comparison, path, "seconds" if name in BY_THE_CLOCK else "steps", [], LookArgs())
    else:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        page.write_text(filled(page.read_text("utf-8")), "utf-8")
    for study_name in STUDIES:
        draw(study_name)
