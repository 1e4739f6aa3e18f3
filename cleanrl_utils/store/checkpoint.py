"""The checkpoint file: tensors and plain values only, so that loading one runs no code from it."""

import dataclasses
import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from cleanrl_utils.base.errors import UsageError, first_line
from cleanrl_utils.base.files import write_bytes
from cleanrl_utils.spaces.encoded import build_space
from cleanrl_utils.store.migrate import complete_checkpoint, convert_stored, stored_part

FORMAT_VERSION = 1
REQUIRED = {"script": str, "config": dict, "global_step": int, "metrics": dict, "spaces": dict, "agent": dict}

Checkpoint = dict[str, Any]
T = TypeVar("T")


def map_tensors(value: Any, function: Any) -> Any:
    """A copy of nested containers with `function` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(item, function) for item in value]
    return value


def save(value: Mapping[str, Any], path: Path) -> None:
    buffer = io.BytesIO()  # torch.save reports a full disk as an internal error, so the writing is ours
    torch.save(map_tensors(value, torch.Tensor.cpu), buffer)
    write_bytes(path, buffer.getvalue())


def checkpoint_path(location: str | Path) -> Path:
    path = Path(location).expanduser()
    return path / "checkpoint.pt" if path.is_dir() else path


def load_checkpoint(location: str | Path | Checkpoint) -> Checkpoint:
    """Open a run folder's checkpoint, or a checkpoint file, on the CPU. One that is already open passes through."""
    if isinstance(location, dict):
        return location
    path = checkpoint_path(location)
    damaged = f"{path} is damaged ({{}}). Copy it again, or use the best.pt of its run folder."
    foreign = f"{path} is not a checkpoint of this library ({{}}). Give a run folder or its checkpoint.pt."
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"no checkpoint at {path}: {error.strerror}. Give a run folder or a checkpoint.") from None
    if not b"PK".startswith(data[:2]):
        raise UsageError(foreign.format("it is not a PyTorch archive, or its start is damaged"))
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if archive.testzip() is not None:  # torch.load does not look at the checksums
                raise zipfile.BadZipFile("wrong checksum")
            is_torch = any(name.endswith("/data.pkl") for name in archive.namelist())
        checkpoint = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if is_torch else None
    except pickle.UnpicklingError:
        raise UsageError(foreign.format("it holds Python objects, which are never loaded")) from None
    except Exception as error:
        raise UsageError(damaged.format(first_line(error))) from None
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("format_version"), int):
        raise UsageError(foreign.format("it has no format_version; bare weights are not enough"))
    if checkpoint["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} has the newer format {checkpoint['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade cleanrl-ppo."
        )
    for key, kind in REQUIRED.items():
        if not isinstance(checkpoint.get(key), kind):
            raise UsageError(damaged.format(f"it has no {key}"))
    return complete_checkpoint(checkpoint, path)


def load_part(part: T, checkpoint: Checkpoint, name: str) -> T:
    """Load what the checkpoint keeps under `name` into a network, a normaliser or an optimiser, and return that."""
    part.load_state_dict(stored_part(checkpoint, name, part))  # type: ignore[attr-defined]
    return part


def stored_args(cls: type[T], checkpoint: Checkpoint) -> T:
    """A flag that `cls` lacks, such as a subclass's, is passed over."""
    names = {field.name for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
    config = {name: value for name, value in checkpoint["config"].items() if name in names}
    return cls(**convert_stored(cls, config, "the checkpoint's config"))


def stored_spaces(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The observation and action spaces that the agent was built for."""
    return build_space(checkpoint["spaces"]["observation"]), build_space(checkpoint["spaces"]["action"])
