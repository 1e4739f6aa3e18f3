"""Run a job's command, and write down how it ended. This outlives a killed launcher, so the next one can read that.

python keeper.py OUTCOME.json PROGRAM ARGUMENT...

It is run by its path and imports only the standard library, so that it adds little to a job's time and memory.
"""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path


def problem_of(command: list[str]) -> str | None:
    """Run the command, and say what went wrong. Signals to the job's process group are the command's to handle."""
    terminated = []
    signal.signal(signal.SIGTERM, lambda *_: terminated.append(True))
    if hasattr(signal, "SIGUSR2"):  # Slurm's warning of the time limit is for submitit; the command ignores it too
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        code = subprocess.call(command, executable=shutil.which(command[0]))
    except OSError as error:
        return f"could not start: {error}"
    if code == 0:
        return "stopped" if terminated else None
    return f"exit status {code}" if code > 0 else f"killed by signal {-code}"


if __name__ == "__main__":
    outcome = {"problem": problem_of(sys.argv[2:])}
    Path(sys.argv[1]).write_text(json.dumps(outcome), encoding="utf-8")
    sys.exit(outcome["problem"] is not None)
