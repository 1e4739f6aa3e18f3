"""The manual's edits, applied to a copy of the real script: each learns, resumes and exports."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import MAIN, ROOT, checkpoint_of, scalars, summary_of, tiny_run

from cleanrl_utils import export
from cleanrl_utils.base.files import import_file

DIFFS = dict(re.findall(r'^```diff title="(\w+)"\n(.*?)^```', (ROOT / "docs/editing.md").read_text(), re.S | re.M))
SMALL = {"num_envs": 8, "num_steps": 16, "total_timesteps": 4096, "learning_rate": 3e-3, "eval_max_steps": 16}


def edited(name):
    shutil.copy(MAIN, "my_ppo.py")
    subprocess.run(["git", "apply", "-p0"], input=DIFFS[name], text=True, check=True)
    assert 15 <= len(re.findall(r"^[+-](?!\+\+|--)", DIFFS[name], re.M)) <= 40
    return import_file(Path("my_ppo.py"))


def assert_resumes_and_exports(script, folder, obs, own_part=None):
    before = checkpoint_of(folder)
    task = {"env_id": before["config"]["env_id"]}
    summary = script.train(script.Args(resume=str(folder), total_timesteps=before["global_step"] + 128, **task))
    assert summary["global_step"] == before["global_step"] + 128
    steps = [each[own_part or "optimizer"]["state"][0]["step"] for each in (before, checkpoint_of(folder))]
    assert steps[1] > steps[0]
    if importlib.util.find_spec("onnxruntime") is None:
        pytest.skip("the last step needs the export extra")
    import onnxruntime

    export.export(export.Args(run_dir=str(folder), script="my_ppo.py", **task))
    session = onnxruntime.InferenceSession("policy.onnx")
    (actions,) = session.run(None, {session.get_inputs()[0].name: np.float32([obs])})
    np.testing.assert_allclose(actions[0], script.load_policy(folder).act(np.float32(obs)), atol=1e-5)


def test_a_beta_policy():
    script = edited("beta")
    folder = tiny_run(script, env_id="known_answers:Sign", env_kwargs={"box": True}, eval_episodes=4, **SMALL)
    assert summary_of(folder)["eval_return"] == 10 and not scalars(folder, "charts/saturated_actions")[0][1]
    assert_resumes_and_exports(script, folder, [0.5, 0])


def test_a_limit_on_costs():
    script = edited("cost")
    flags = SMALL | {"env_id": "known_answers:Toll", "gamma": 0.8, "total_timesteps": 7680, "init_logstd": -1.5}
    folder = tiny_run(script, **flags)
    assert np.mean([cost for _, cost in scalars(folder, "charts/cost")[-20:]]) == pytest.approx(0.25, abs=0.04)
    assert summary_of(folder)["eval_return"] == pytest.approx(5, abs=0.7)  # with no limit, it would be 10
    assert checkpoint_of(folder)["cost_limit"]["price"].item() == pytest.approx(1, abs=0.2)  # 1 = 2 * action * price
    assert_resumes_and_exports(script, folder, [0], "cost_optimizer")


def test_curiosity():
    script = edited("curiosity")
    flags = SMALL | {"env_id": "Corridor-v0", "max_episode_steps": 16, "novelty_coef": 0}
    folder = tiny_run(script, **flags)
    assert (summary_of(folder)["eval_return"], summary_of(tiny_run(**flags))["eval_return"]) == (1, 0)
    assert_resumes_and_exports(script, folder, [3], "curiosity_optimizer")


@pytest.mark.parametrize("name", ["ppo", "ppo_continuous_action", "ppo_replay"])
def test_a_weight_that_is_added_to_the_agent_is_trained(name):
    source = (ROOT / f"cleanrl/{name}.py").read_text().replace("self.actor(obs)", "self.actor(obs) + self.shift")
    added = "        self.shift = nn.Parameter(torch.zeros(self.distribution.size))\n        seen = "
    Path("mine.py").write_text(source.replace("        seen = ", added))
    folder = tiny_run(import_file(Path("mine.py")), env_id="CartPole-v1" if name == "ppo" else "Pendulum-v1")
    assert checkpoint_of(folder)["agent"]["shift"].all()
