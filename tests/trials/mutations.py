"""Break the algorithm on purpose, in a copy of the project, and see whether the tests notice.

python tests/trials/mutations.py

The test that keeps the scripts' copies equal is left out, since it would catch any change to one copy.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
NAMES = ("updates", "maths", "scales", "qrnn", "variants", "atari", "invariances", "learning")
TESTS = [f"tests/scripts/test_{name}.py" for name in NAMES]
MAIN = "ppo_continuous_action"


class Mutation(NamedTuple):
    fault: str
    script: str
    right: str
    wrong: str


MUTATIONS = [
    Mutation("a flipped policy loss", "ppo_atari", "policy_loss = -torch.min(", "policy_loss = torch.min("),
    Mutation("a flipped entropy bonus", "ppo_qrnn", "- args.ent_coef *", "+ args.ent_coef *"),
    Mutation("the optimistic clip", "ppo", "-torch.min(ratio", "-torch.max(ratio"),
    Mutation("the optimistic value clip", "ppo", "torch.max(value_loss", "torch.min(value_loss"),
    Mutation("no mask at a termination", MAIN, "next_values.masked_fill(terminated.bool(), 0.0)", "next_values"),
    Mutation("GAE runs on past a time limit", MAIN, "terminated.logical_or(truncated)", "terminated.bool()"),
    Mutation("next values off by one", "ppo_atari", "torch.cat([values[1:],", "torch.cat([values[:-1],"),
    Mutation("bootstrap from the next episode", MAIN, "step.final_obs[step.truncated]", "step.obs[step.truncated]"),
    Mutation("the same, with discrete actions", "ppo", "step.final_obs[step.truncated]", "step.obs[step.truncated]"),
    Mutation("the same, with pixels", "ppo_atari", "step.final_obs[step.truncated]", "step.obs[step.truncated]"),
    Mutation("the same, with memory", "ppo_qrnn", "step.final_obs[step.truncated]", "step.obs[step.truncated]"),
    Mutation("a rollout starts one step back", "ppo", "obs = rollout.obs[-1]", "obs = rollout.obs[-2]"),
    Mutation("gradients pile up", "ppo_qrnn", "optimizer.zero_grad()", "pass"),
    Mutation("the critic's step size is not scaled", MAIN, " * args.critic_lr_scale", ""),
    Mutation("the discounted return never restarts", MAIN, "* ~ended[:-1]", "* np.ones(ended[:-1].shape)"),
    Mutation("memory outlives a time limit", "ppo_qrnn", "step.terminated | step.truncated |", "step.terminated |"),
    Mutation("a price on staying alive", "ppo", "1 - self.gamma * ~terminated", "1 - self.gamma"),
    Mutation("evaluation skips the normaliser", MAIN, "self.normalizer(obs)", "obs.float()"),
]


def mutated(mutation: Mutation) -> str:
    source = (ROOT / "cleanrl" / f"{mutation.script}.py").read_text()
    if source.count(mutation.right) != 1:
        raise ValueError(f"{mutation.script}.py must hold {mutation.right!r} once. Update this mutation.")
    return source.replace(mutation.right, mutation.wrong)


def first_failure(mutation: Mutation | None) -> str | None:
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("cleanrl", "cleanrl_utils", "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        if mutation:
            Path(copy, "cleanrl", f"{mutation.script}.py").write_text(mutated(mutation))
        result = subprocess.run(
            [sys.executable, "-m", "pytest", "-x", *TESTS], cwd=copy, capture_output=True, text=True
        )
    failure = re.search(r"^FAILED ([\w/.:]+)", result.stdout, re.MULTILINE)
    if result.returncode and not failure:
        raise SystemExit(f"The tests could not run:\n{result.stdout}{result.stderr}")
    return failure[1] if failure else None


if __name__ == "__main__":
    if failed := first_failure(None):
        raise SystemExit(f"{failed} fails with no mutation. Fix that first.")
    caught = 0
    for each in MUTATIONS:
        failed = first_failure(each)
        caught += failed is not None
        print(f"{each.script}.py, {each.fault}: {failed or 'NOT CAUGHT'}", flush=True)
    print(f"{caught} of {len(MUTATIONS)} caught")
    sys.exit(caught < len(MUTATIONS))
