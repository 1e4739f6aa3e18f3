"""The code that a run rests on: its script, a user's own environment and wrappers, and the files that those import.

Nothing is imported to find them. Installed packages and `cleanrl_utils` are left out, since they have versions.
"""

import ast
import hashlib
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

SUPPORT = Path(__file__).resolve().parents[1]
SCRIPTS = SUPPORT.parent / "cleanrl"
LIBRARIES = (SUPPORT, Path(sysconfig.get_path("stdlib")).resolve())
ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_]\w*")  # as a string given to gymnasium.register
MODEL = re.compile(r"""\bmodel['"]?\s*[:=]\s*['"]?([^'"\n<]+\.(?:xml|mjcf|urdf))\b""", re.IGNORECASE)


def script_files(script: Path, args_class: type | None = None) -> list[Path]:
    """The script comes first. `args_class` may be from a file that builds on it, as RPO's is."""
    return _with_imports([script, *(_files_of(args_class.__module__) if args_class else [])])


def env_files(env_id: str, wrappers: Iterable[str] = ()) -> list[Path]:
    """Empty for an installed environment under installed wrappers."""
    sources = [env_id.rpartition(":")[0], *(name.rpartition(":" if ":" in name else ".")[0] for name in wrappers)]
    return named_files(sources)


def model_files(text: str) -> list[Path]:
    """A robot's model, where a command, a config or the JSON of --env-kwargs names one."""
    paths = [Path(os.path.expanduser(name)).resolve() for name in MODEL.findall(text)]
    return [path for path in paths if os.path.isfile(path)]


def named_files(sources: Iterable[str]) -> list[Path]:
    """The files behind modules' names and files' paths."""
    return _with_imports([path for source in sources for path in _files_of(source)])


def digest(files: Iterable[Path]) -> str | None:
    """One SHA-256 of their contents, wherever they lie. That of a single file is the file's own."""
    hashes = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)
    if len(hashes) > 1:
        return hashlib.sha256("".join(hashes).encode()).hexdigest()
    return hashes[0] if hashes else None


def joined(earlier: str | None, now: str | None) -> str | None:
    """A resumed run's digest. If the code was edited on the way, it is each version's, with + between them."""
    return "+".join(dict.fromkeys(filter(None, [*(earlier or "").split("+"), now]))) or None


def _is_own(path: Path) -> bool:
    if path.parent == SCRIPTS:
        return path.name != "__init__.py"
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not is_installed and not any(path.is_relative_to(folder) for folder in LIBRARIES)


def _files_under(root: Path, module: str) -> list[Path]:
    """The module's file, and the `__init__.py` of each package on the way to it."""
    parts = module.split(".")
    stems = [root.joinpath(*parts[: count + 1]) for count in range(len(parts))]
    candidates = [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py"))]
    return [path.resolve() for path in candidates if os.path.isfile(path)]


def _import_roots(module: str) -> list[Path]:
    """The folders from which Python would import the module's outermost package."""
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return []
    if spec is None:
        return [Path.cwd()]
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return [Path(place).parent for place in places]


def _files_of(source: str, beside: Path | None = None) -> list[Path]:
    """`beside` is the folder of the file that imports it."""
    if source.endswith(".py"):
        found = [Path(os.path.expanduser(source)).resolve()]
    elif not all(part.isidentifier() for part in source.split(".")):
        found = []
    elif source == "__main__" or source.startswith("users_file_"):  # no search would find these
        found = [Path(getattr(sys.modules.get(source), "__file__", None) or "").resolve()]
    else:
        roots = [*([beside] if beside else []), *_import_roots(source)]
        found = next(filter(None, (_files_under(root, source) for root in roots)), [])
    return [path for path in found if os.path.isfile(path) and _is_own(path)]


@lru_cache(maxsize=1024)
def _imports(source: bytes) -> list[tuple[int, str]]:
    """Each name that may be a module, after the number of dots that a relative import puts before it."""
    found: list[tuple[int, str]] = []
    with suppress(SyntaxError, ValueError):  # running it will show the error
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                found += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                found += [(node.level, f"{node.module or ''}.{alias.name}".strip(".*")) for alias in node.names]
            elif isinstance(node, ast.Constant) and (entry_point := ENTRY_POINT.fullmatch(str(node.value))):
                found.append((0, entry_point[1]))
    return found


def _imported_by(path: Path) -> Iterator[Path]:
    for dots, module in _imports(path.read_bytes()):
        if dots:
            yield from _files_under(path.parent.joinpath(*[".."] * (dots - 1)), module)
        else:
            yield from _files_of(module, path.parent)


def _with_imports(start: Iterable[Path]) -> list[Path]:
    files = list(dict.fromkeys(path.resolve() for path in start))
    for path in files:  # the list grows as it is read
        files += [found for found in dict.fromkeys(_imported_by(path)) if found not in files]
    return files
