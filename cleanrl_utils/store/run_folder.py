"""Name, create, find and lock run folders, and record which code made them."""

import errno
import glob
import os
import platform
import subprocess
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from cleanrl_utils.base.errors import UsageError, warn
from cleanrl_utils.base.files import file_name, read_json, write_bytes
from cleanrl_utils.base.jobs import job_id, tell_launcher
from cleanrl_utils.base.markup import shell_line
from cleanrl_utils.base.sources import SCRIPTS
from cleanrl_utils.config.run_args import ScriptArgs

PACKAGES = ["cleanrl-ppo", "torch", "numpy", "gymnasium", "mujoco", "dm_control", "ale-py", "envpool", "playground"]
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_SECONDS = 30.0

_opened: list[Path] = []  # by this process, which may train one run after another


def _prefix(args: ScriptArgs) -> str:
    """Without the dots of a path such as ./my_env.py, which would hide the folder."""
    return file_name(f"{args.env_id}__{args.exp_name}__{args.seed}__".lstrip("./\\"))


def create_folder(args: ScriptArgs) -> Path:
    root, stamp = Path(args.runs_dir).expanduser(), int(time.time())
    try:
        root.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                (folder := root / f"{_prefix(args)}{stamp}").mkdir()
                return folder
            stamp += 1
    except OSError as error:
        raise UsageError(f"cannot make a run folder in {root}: {error.strerror}. Choose another --runs-dir.") from None


def own_job() -> str | None:
    """What every attempt at this run has in common, if the launcher or torchrun may start it again."""
    if job_id() or os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
        return job_id()
    # torchrun's run id may be "none" every time. Its logs lie in {launch}/attempt_{n}/{rank}, and a launch is unique.
    launch = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent.name
    return f"torchrun-{launch or os.environ['TORCHELASTIC_RUN_ID']}-{len(_opened)}"


def folder_of_job(args: ScriptArgs) -> Path | None:
    """The folder that an earlier attempt at this run left."""
    if job := own_job():
        for folder in sorted(Path(args.runs_dir).expanduser().glob(glob.escape(_prefix(args)) + "*"), reverse=True):
            if read_json(folder / "summary.json").get("job_id") == job:
                return folder
    return None


def open_folder(args: ScriptArgs) -> Path:
    folder = Path(args.resume) if args.resume else folder_of_job(args) or create_folder(args)
    _opened.append(folder)
    tell_launcher(folder)
    return folder


def lock_folder(folder: Path) -> BaseFileLock:
    """The operating system releases the lock when its process dies, so none goes stale."""
    lock: BaseFileLock = FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        try:
            lock.acquire(timeout=1)  # a command that lists runs holds it for a moment
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            lock = _lease_folder(folder)
    except Timeout:
        raise UsageError(f"{folder} is in use by another run. Wait for that run, or stop it first.") from None
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error.strerror}. Copy it to a writable place.") from None
    return lock


def _lease_folder(folder: Path) -> BaseFileLock:
    """For a file system without locks: a marker that its holder keeps fresh, and that lapses after a kill."""
    lease = SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS)
    try:
        lease.acquire(timeout=0)
    except Timeout:
        warn(f"{folder} is marked as in use. Watching for {1.5 * LEASE_SECONDS:g} s whether that run is alive.")
        lease.acquire(timeout=1.5 * LEASE_SECONDS)
    return lease


def keep_code(folder: Path, files: list[Path], step: int) -> None:
    """Of two files with one name, the second is kept under its folder's name as well."""
    names: list[str] = []
    for file in files:
        names.append(f"{file.parent.name}.{file.name}" if file.name in names else file.name)
        copy, code = folder / names[-1], file.read_bytes()
        if copy.exists() and copy.read_bytes() != code:
            copy = copy.with_suffix(f".from-step-{step}.py")
            warn(f"{file.name} has changed since this run began. The new code is kept as {copy.name}.")
        write_bytes(copy, code)


def is_builtin(script: Path) -> bool:
    return script.resolve().parent == SCRIPTS


def command_for(script: Path) -> str:
    return f"python -m cleanrl.{script.stem}" if is_builtin(script) else shell_line(["python", str(script)])


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def git_commit(script: Path) -> str | None:
    """The commit of the repository that tracks the script, ending in -dirty if tracked files have changed."""
    git = ["git", "-C", str(script.resolve().parent)]
    try:
        subprocess.run([*git, "ls-files", "--error-unmatch", script.name], capture_output=True, check=True)
        describe = [*git, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(describe, capture_output=True, check=True, text=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
