"""What the launcher and the scripts agree on. It imports no heavy package, so that the launcher starts at once."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from cleanrl_utils.base.errors import UsageError

JOB_VARIABLE = "CLEANRL_JOB_ID"  # set by the launcher: a hash of the job's command, environment and seed
TAGS_VARIABLE = "CLEANRL_JOB_TAGS"  # a JSON list, since a tag in WANDB_TAGS cannot hold a comma
FOLDER_VARIABLE = "CLEANRL_JOB_FOLDER_FILE"  # a file in which the launcher wants the path of the run folder


def environment_tags() -> list[str]:
    tags = [tag.strip() for tag in os.environ.get("WANDB_TAGS", "").split(",") if tag.strip()]
    return tags + json.loads(os.environ.get(TAGS_VARIABLE) or "[]")


def job_id() -> str | None:
    return os.environ.get(JOB_VARIABLE) or None


def tell_launcher(folder: Path) -> None:
    if file := os.environ.get(FOLDER_VARIABLE):
        Path(file).write_bytes(os.fsencode(folder.absolute()))


@dataclass(frozen=True)
class Place:
    """Where this process stands among those that torchrun has started for one run."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0  # on its machine
    is_one_machine: bool = True

    def name_of(self, rank: int) -> str:
        return f"rank {rank} of {self.count}"


def own_place() -> Place:
    if os.environ.get("WORLD_SIZE", "") in ("", "1") or "RANK" not in os.environ:
        return Place()
    texts = [os.environ.get(name, "0") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    if not all(text.isdecimal() for text in texts) or int(texts[0]) >= int(texts[1]):
        raise UsageError(f"RANK={texts[0]} and WORLD_SIZE={texts[1]} are not as torchrun sets them. Unset them.")
    rank, count, local_rank, local_count = map(int, texts)
    return Place(rank, count, local_rank, local_count == count)


def refuse_torchrun(script: str) -> None:
    """For a script that shares nothing. Its processes would each train alone, and with the same seed."""
    if (count := own_place().count) > 1:
        raise UsageError(
            f"{script} trains in one process, but torchrun has started {count} (WORLD_SIZE). Start it with python. "
            "Today's ppo_continuous_action.py, ppo_atari.py and ppo_structured.py can use several, as can their copies."
        )


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
