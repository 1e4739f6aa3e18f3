"""Fill in and submit a Slurm script template of CleanRL's kind."""

import re
import shlex
import shutil
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.base.jobs import JOB_VARIABLE
from cleanrl_utils.base.progress import say
from cleanrl_utils.sweep.job import Job, Settings
from cleanrl_utils.sweep.slurm import max_array_size


def _arrays(jobs: Sequence[Job], limit: int) -> Iterator[list[Job]]:
    """A template holds one command, and as many whole environments as fit in an array of `limit` tasks."""
    for _, same_command in groupby(jobs, lambda job: job.command):
        arm = list(same_command)
        seeds = len({job.seed for job in arm})
        size = limit // seeds * seeds or 1
        yield from (arm[first : first + size] for first in range(0, len(arm), size))


def _filled(path: str, jobs: Sequence[Job], workers: int, resources: dict[str, str | None]) -> str:
    """Task i of the array is environment i // len_seeds with seed i % len_seeds."""
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--slurm-template-path cannot be read: {error}") from None
    env_ids, seeds = dict.fromkeys(job.env_id for job in jobs), dict.fromkeys(str(job.seed) for job in jobs)
    values = resources | {
        "array": f"0-{len(jobs) - 1}" + (f"%{workers}" if workers else ""),
        "command": shlex.join(jobs[0].command),
        "env_ids": f"({shlex.join(env_ids)})",
        "seeds": f"({shlex.join(seeds)})",
        "len_seeds": str(len(seeds)),
    }

    def value_of(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise UsageError(f"{path} holds {match[0]}, but the names that can be filled in are {', '.join(values)}.")
        if (value := values[match[1]]) is None:
            raise UsageError(f"{path} holds {match[0]}, which needs --slurm-total-cpus.")
        return value

    if "{{command}}" not in template:
        raise UsageError(f"{path} has no {{{{command}}}}, so it would not run --command.")
    script = re.sub(r"\{\{(\w+)\}\}", value_of, template)
    ids = " ".join(job.id for job in jobs)
    identity = f"job_ids=({ids})\nexport {JOB_VARIABLE}=${{job_ids[$SLURM_ARRAY_TASK_ID]}}\n"
    # Slurm reads #SBATCH lines only up to the first command.
    return re.sub(r"\A([ \t]*(#.*)?\n)*", lambda header: header[0] + identity, script)


def use_template(
    template: str, jobs: Sequence[Job], workers: int, resources: dict[str, str | None], settings: Settings
) -> None:
    """Write a script for each array. Each waits for the one before it, which keeps to `workers` at once."""
    dependency: list[str] = []
    for array in _arrays(jobs, max_array_size()):
        script = _filled(template, array, workers, resources)
        Path("slurm/logs").mkdir(parents=True, exist_ok=True)  # CleanRL's templates log there, and Slurm makes none
        path = Path("slurm", f"{uuid.uuid4().hex[:12]}.slurm")
        path.write_text(script, encoding="utf-8")
        say(f"Wrote {path}")
        if not workers:
            continue
        if not shutil.which("sbatch"):
            raise UsageError(f"sbatch is not on the PATH. Submit {path} from a Slurm login node.")
        command = ["sbatch", "--parsable", *dependency, str(path)]
        result = subprocess.run(command, env=settings.environment(), capture_output=True, text=True)
        if result.returncode:
            raise UsageError(f"Slurm refused {path}: {result.stderr.strip()}")
        say(f"Submitted Slurm job {result.stdout.strip()}. Follow it with squeue.")
        dependency = [f"--dependency=afterany:{result.stdout.strip().partition(';')[0]}"]
