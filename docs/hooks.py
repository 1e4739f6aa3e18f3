"""Fill in code and flag tables from the source when the site is built, so that they cannot drift.

`<!-- code FILE NAME... -->` shows those definitions, and `<!-- flags FILE -->` the flags that the file declares.
"""

import ast
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def _definitions(file: str) -> tuple[list[str], dict[str, Any]]:
    source = (ROOT / file).read_text("utf-8")
    return source.splitlines(), {node.name: node for node in ast.parse(source).body if hasattr(node, "name")}


def code(file: str, *names: str) -> str:
    lines, nodes = _definitions(file)
    parts = ["\n".join(lines[nodes[name].lineno - 1 : nodes[name].end_lineno]) for name in names]
    return f'```python title="{file}"\n' + "\n\n\n".join(parts) + "\n```"


def flags(file: str) -> str:
    lines, nodes = _definitions(file)
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for field in next(node for name, node in nodes.items() if name.endswith("Args")).body:
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name):
            default = ast.unparse(field.value) if field.value else "required"
            default = {"Path(__file__).stem": Path(file).stem, "field(default_factory=dict)": "{}"}.get(
                default, default
            )
            meaning = lines[(field.end_lineno or 0) - 1].partition("  # ")[2].replace("|", "&#124;")
            if meaning and not (file.endswith("run_args.py") and "each script sets" in meaning):
                rows.append(f"| <nobr>`--{field.target.id.replace('_', '-')}`</nobr> | `{default}` | {meaning} |")
    return "\n".join(rows)


def on_page_markdown(markdown: str, **_: Any) -> str:
    makers: dict[str, Any] = {"code": code, "flags": flags}
    return re.sub(r"^<!-- (code|flags) (.+) -->$", lambda m: makers[m[1]](*m[2].split()), markdown, flags=re.MULTILINE)
