"""Fill in code and flag tables from the source when the site is built, so that they cannot drift.

`<!-- code FILE NAME... -->` shows those definitions, and `<!-- flags FILE -->` the flags that the file's Args
class declares. Names after FILE choose other classes. `<!-- arguments FILE CLASS PARENT -->` lists a robot's.
"""

import ast
import dataclasses
import importlib
import json
import re
from pathlib import Path
from typing import Any

from cleanrl_utils.config import descriptions
from cleanrl_utils.config.flags import flag
from cleanrl_utils.config.rules import RECORD

ROOT = Path(__file__).resolve().parent.parent


def code(file: str, *names: str) -> str:
    source = (ROOT / file).read_text("utf-8")
    lines, nodes = source.splitlines(), {node.name: node for node in ast.parse(source).body if hasattr(node, "name")}
    starts = {name: min(each.lineno for each in [nodes[name], *nodes[name].decorator_list]) for name in names}
    parts = ["\n".join(lines[starts[name] - 1 : nodes[name].end_lineno]) for name in names]
    return f'```python title="{file}"\n' + "\n\n\n".join(parts) + "\n```"


def flags(file: str, *class_names: str) -> str:
    """One table, with a row for each group's title."""
    module = importlib.import_module(file.removesuffix(".py").replace("/", "."))
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    classes = [getattr(module, name) for name in class_names or [n for n in own if n.endswith("Args")][:1]]
    names, cls = {name for each in classes for name in each.__annotations__}, classes[-1]
    meanings, rows = descriptions.meanings(cls), ["| Flag | Default | Meaning |", "|---|---|---|"]
    groups = {group: [f for f in fields if f.name in names] for group, fields in descriptions.grouped(cls).items()}
    groups = {group: fields for group, fields in groups.items() if fields and group != RECORD}
    for group, fields in groups.items():
        rows += [f"| **{group.title.capitalize()}** | | |"] * (len(groups) > 1)
        for field in fields:
            default = descriptions.default_of(field)
            shown = "required" if default is dataclasses.MISSING else f"`{descriptions.as_typed(default)}`"
            shown = "the script's" if len(classes) > 1 and not group.place else shown
            meaning = meanings.get(field.name, "").replace("|", "&#124;")
            rows.append(f"| <nobr>`{flag(field.name)}`</nobr> | {shown} | {meaning} |")
    return "\n".join(rows)


def arguments(file: str, name: str, parent: str) -> str:
    """A robot's, with its defaults beside those of the class that it builds on."""
    module = importlib.import_module(file.removesuffix(".py").replace("/", "."))
    classes = getattr(module, name), getattr(module, parent)
    defaults = [{each.name: descriptions.default_of(each) for each in dataclasses.fields(cls)} for cls in classes]
    meanings, rows = (
        descriptions.meanings(classes[0]),
        [f"| Argument | `{name}` | `{parent}` | Meaning |", "|---|---|---|---|"],
    )
    for key in defaults[0]:
        shown = [f"`{json.dumps(own[key])}`" if key in own and key != "model" else "" for own in defaults]
        rows.append(f"| `{key}` | {' | '.join(shown)} | {meanings[key]} |")
    return "\n".join(rows)


def on_page_markdown(markdown: str, **_: Any) -> str:
    makers: dict[str, Any] = {"code": code, "flags": flags, "arguments": arguments}
    return re.sub(
        rf"^<!-- ({'|'.join(makers)}) (.+) -->$", lambda m: makers[m[1]](*m[2].split()), markdown, flags=re.MULTILINE
    )
