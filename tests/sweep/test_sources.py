"""Which files a run rests on, found without importing them."""

import hashlib
import sys
from pathlib import Path

from helpers import ROOT

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.base.sources import digest, env_files, joined, script_files

FILES = {
    "robot.py": "import numpy, os\nfrom parts import legs\nraise SystemExit('was imported')",
    "parts/__init__.py": "",
    "parts/legs.py": "from .motors import torque\nfrom . import *",
    "parts/motors.py": "import robot\ntorque = 1",
    "parts/unused.py": "",
    "tasks/__init__.py": "register('Reach-v0', entry_point='tasks.reach:Reach')",
    "tasks/reach.py": "def broken(:",
    "elsewhere/noise.py": "import scale",
    "elsewhere/scale.py": "",
}


def test_an_environment_rests_on_its_own_files_and_no_installed_ones(tmp_path, monkeypatch):
    for module in ("robot", "parts", "tasks", "scale"):  # other tests import files of these names
        monkeypatch.delitem(sys.modules, module, raising=False)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def names(*arguments):
        return {path.relative_to(tmp_path).as_posix() for path in env_files(*arguments)}

    robot = {"robot.py", "parts/__init__.py", "parts/legs.py", "parts/motors.py"}
    assert names("robot.py:Robot") == names("robot:Robot") == robot and "robot" not in sys.modules
    assert names("tasks:Reach-v0") == {"tasks/__init__.py", "tasks/reach.py"}
    assert names("Pendulum-v1", ["elsewhere/noise.py:Noise"]) == {"elsewhere/noise.py", "elsewhere/scale.py"}
    assert names("Pendulum-v1", ["tasks.reach.Wrapper"]) == {"tasks/__init__.py", "tasks/reach.py"}
    assert names("ale_py:ALE/Pong-v5", ["gymnasium.wrappers.ClipAction", "ClipReward"]) == set()
    assert names("missing.py:Env", ["no.such.Wrapper", "../odd:Name"]) == set()

    before = digest(env_files("robot:Robot"))
    Path("parts/unused.py").write_text("edited = True")
    assert digest(env_files("robot:Robot")) == before
    Path("parts/motors.py").write_text("torque = 2")
    assert digest(env_files("robot:Robot")) != before


def test_rpo_rests_on_both_scripts_from_whichever_it_is_found():
    own, parent = ROOT / "cleanrl/rpo_continuous_action.py", ROOT / "cleanrl/ppo_continuous_action.py"
    assert set(script_files(own)) == set(script_files(parent, rpo.Args)) == {own, *script_files(parent)}
    assert script_files(parent, rpo.Args)[0] == parent and own not in script_files(parent)


def test_digests():
    minimal = ROOT / "cleanrl/ppo_minimal.py"
    assert digest(script_files(minimal)) == hashlib.sha256(minimal.read_bytes()).hexdigest()
    assert digest([]) is joined(None, None) is None
    assert [joined("a", "a"), joined("a", "b"), joined("a+b", "a"), joined(None, "a")] == ["a", "a+b", "a+b", "a"]
