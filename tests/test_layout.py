"""The scripts repeat each other on purpose. These tests keep the copies equal and the imports pointing one way."""

import ast
from collections import defaultdict

import pytest
from helpers import ROOT, SCRIPTS, python

# Definitions that each script writes in its own way. Any other name that two scripts share must have one body.
OWN = {"Args", "make_env", "Agent", "Rollout", "collect_rollout", "estimate_advantages", "Batch", "ppo_loss"}
OWN |= {"gradient_step", "update", "Policy", "load_policy", "train"}
COMMANDS = {f"cleanrl_utils.{name}" for name in ("benchmark", "compare", "evaluate", "render", "export")}


def test_repeated_definitions_are_equal():
    copies = defaultdict(list)
    for name in SCRIPTS:
        source = (ROOT / "cleanrl" / f"{name}.py").read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in OWN:
                copies[node.name].append(ast.get_source_segment(source, node))
    assert [name for name, bodies in copies.items() if len(set(bodies)) > 1] == []
    counts = {"compute_gae": 4, "layer_init": 4, "ObsNormalizer": 3, "variant_terms": 3, "make_convolutions": 2}
    assert {name: len(copies[name]) for name in counts} == counts


@pytest.mark.parametrize("package", ["cleanrl", "cleanrl_utils"])
def test_imports_point_one_way(package):
    for path in (ROOT / package).rglob("*.py"):
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {".".join((prefix + alias.name).split(".")[:2]) for alias in node.names}
        scripts = {name for name in imported if name.split(".")[0] == "cleanrl"}
        assert not imported & COMMANDS, path
        assert scripts == ({"cleanrl.ppo_continuous_action"} if path.stem.startswith("rpo") else set()), path


def test_importing_the_scripts_loads_nothing_heavy_and_changes_nothing(tmp_path):
    code = f"""if True:
        import os, sys, gymnasium, torch
        state = lambda: (dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist())
        before = state()
        from cleanrl import {", ".join(SCRIPTS)}
        heavy = {{"wandb", "moviepy", "mujoco", "dm_control", "ale_py", "matplotlib", "jax", "envpool"}}
        registered = [name in gymnasium.registry for name in ("CartPole-v2", "CartPoleContinuous-v2")]
        print(heavy & set(sys.modules), state() == before, registered)
    """
    assert python("-c", code).stdout == "set() True [False, True]\n" and not list(tmp_path.iterdir())
