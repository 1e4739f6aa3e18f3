"""The scripts repeat each other on purpose. These tests keep the copies equal and the imports pointing one way."""

import ast
import re
from collections import defaultdict

from helpers import ALL_SCRIPTS, ROOT, python

from cleanrl_utils import script

# Definitions that each script writes in its own way. Any other name that two scripts share must have one body.
OWN = {"Args", "make_env", "Agent", "Rollout", "collect_rollout", "estimate_advantages", "Batch", "ppo_loss"}
OWN |= {"gradient_step", "update", "Policy", "load_policy", "train", "anneal", "settle_args"}
# A module imports from its own folder and from the rows below it.
LAYERS = [
    "benchmark compare evaluate render export tuner diagnose runs __init__",
    "script",
    "run viewer tuning",
    "multi_agent",
    "envs robots policy results diagnosis",
    "store hardware",
    "config spaces sweep",
    "base",
]
ROW = {name: row for row, names in enumerate(LAYERS) for name in names.split()}


def test_repeated_definitions_are_equal():
    copies = defaultdict(list)
    for name in [*ALL_SCRIPTS, "ppo_multi_agent"]:
        source = (ROOT / "cleanrl" / f"{name}.py").read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in OWN:
                copies[node.name].append(ast.get_source_segment(source, node))
    assert [name for name, bodies in copies.items() if len(set(bodies)) > 1] == []
    counts = {"compute_gae": 6, "layer_init": 7, "ObsNormalizer": 6, "RewardScaler": 6, "Gaussian": 4, "Categorical": 5}
    assert {name: len(copies[name]) for name in counts} == counts


def test_a_script_defines_each_name_above_its_first_use():
    for path in (ROOT / "cleanrl").glob("*.py"):
        tree = ast.parse(path.read_text())
        lines = {node.name: node.lineno for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        for node in ast.walk(tree):
            name = node.id if isinstance(node, ast.Name) else node.value if isinstance(node, ast.Constant) else None
            assert name not in lines or lines[name] <= node.lineno, f"{path.name}:{node.lineno} looks ahead to {name}"


def test_the_manual_lists_every_name_that_a_script_imports():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text().partition("## For a copy")[2]))
    assert all(hasattr(script, name) for name in listed)
    for path in (ROOT / "cleanrl").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cleanrl_utils"):
                assert node.module == script.__name__ and {alias.name for alias in node.names} <= listed, path.name


def imports_of(path):
    """The first two parts of each name that a file imports, at its top or inside a function."""
    imported = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {tuple((prefix + alias.name).split(".")[:2]) for alias in node.names}
    return imported


def test_support_code_imports_only_from_the_layers_below():
    for path in (ROOT / "cleanrl_utils").rglob("*.py"):
        own = path.relative_to(ROOT / "cleanrl_utils").parts[0].removesuffix(".py")
        assert own in ROW, path
        for package, *folder in imports_of(path):
            assert package != "cleanrl", path
            if package == "cleanrl_utils" and folder != [own]:
                assert ROW[folder[0]] > ROW[own], f"{path} imports {folder[0]}"


def test_importing_the_scripts_loads_nothing_heavy_and_changes_nothing(tmp_path):
    code = f"""if True:
        import os, sys, gymnasium, torch
        state = lambda: (dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist())
        before = state()
        from cleanrl import {", ".join(ALL_SCRIPTS)}, ppo_multi_agent
        heavy = {{"wandb", "moviepy", "mujoco", "dm_control", "ale_py", "matplotlib", "jax", "envpool", "pettingzoo"}}
        registered = [name in gymnasium.registry for name in ("CartPole-v2", "CartPoleContinuous-v2")]
        print(heavy & set(sys.modules), state() == before, registered)
    """
    assert python("-c", code).stdout == "set() True [False, True]\n" and not list(tmp_path.iterdir())
