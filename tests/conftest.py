import os

import pytest
import torch

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
for name in ("WANDB_TAGS", "WANDB_API_KEY", "MUJOCO_GL", "DISPLAY", "CLEANRL_JOB_ID", "CLEANRL_JOB_TAGS"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """.ci/run installs every extra and system package, so there a skip is a failure, unless it is for a GPU."""
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report
