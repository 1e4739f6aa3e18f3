"""Score a uniformly random policy on the Atari suite, with the preprocessing and the evaluation of ppo_atari.py.

python benchmark/random_play.py
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from studies.rows import RESULTS, write_rows

from cleanrl import ppo_atari
from cleanrl_utils.base.errors import exit_on_error
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.policy.evaluation import evaluate_policy
from cleanrl_utils.store.run_folder import git_commit
from cleanrl_utils.sweep.suites import SUITES


@dataclass(kw_only=True)
class Args:
    """Score a uniformly random policy on Atari games."""

    env_ids: tuple[str, ...] = tuple(SUITES["atari"])  # the games
    episodes: int = 30  # whole games of each
    out: str = str(RESULTS / "random.csv")  # the file to write


def score(env_id: str, episodes: int) -> dict[str, object]:
    torch.manual_seed(1)
    with ppo_atari.make_env(ppo_atari.Args(env_id=env_id)) as env:
        choices = int(env.action_space.n)  # type: ignore[attr-defined]
        result = evaluate_policy(lambda obs, deterministic: torch.randint(choices, (1,)), env, episodes, seed=1)
    print(f"{env_id}: {result}", flush=True)
    figures = {"score": f"{result.mean:.1f}", "spread": f"{result.std:.1f}"}
    return {"env_id": env_id, "episodes": episodes, **figures, "commit": (git_commit(Path(__file__)) or "")[:12]}


if __name__ == "__main__":
    with exit_on_error():
        args = parse_flags(Args)
        write_rows(Path(args.out), [score(env_id, args.episodes) for env_id in args.env_ids])
