"""Each form of an action mask is applied in each script for discrete actions. `Masked` fails at an illegal action."""

import numpy as np
import odd
import pytest
from gymnasium.vector import SyncVectorEnv
from helpers import ppo, ppo_qrnn, refusal, summary_of, tiny_args, tiny_run

from cleanrl import ppo_structured
from cleanrl_utils import export
from cleanrl_utils.base.errors import RunError


def run(script, env_id="odd:Masked", **flags):
    return tiny_run(script, env_id=env_id, total_timesteps=32, eval_episodes=3, **flags)


@pytest.mark.parametrize(
    ("script", "form"),
    [
        *[(ppo, form) for form in ("info", "plural", "method", "attribute", "observation")],
        (ppo_qrnn, "info"),
        (ppo_structured, "attribute"),
        (ppo_structured, "plural"),
    ],
)
def test_no_illegal_action_in_training_evaluation_or_act(script, form):
    folder = run(script, env_kwargs={"form": form}, frame_stack=2, num_threads=1 + (form == "info"))
    policy, env = script.load_policy(folder), odd.Masked(form)
    for seed in range(10):
        obs, _ = env.reset(seed=seed)
        env.step(policy.act(obs, seed % 2 == 0, None if form == "observation" else env.mask))
    assert "action_mask" in refusal(policy.act, {"noise": obs["noise"]})
    assert "no legal action" in refusal(policy.act, obs, action_mask=np.zeros(5))


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("odd:masked_batch", {"form": "plural", "mode": "NextStep"}),
        ("odd:masked_batch", {"form": "attribute", "mode": "SameStep"}),
        ("odd:masked_batch", {"form": "observation", "mode": "Disabled"}),
        ("structured_envs:OwnBatch", {}),
    ],
    ids=str,
)
def test_nor_in_a_batch(env_id, kwargs):
    assert summary_of(run(ppo, env_id, env_kwargs=kwargs))["status"] == "finished"


@pytest.mark.parametrize("batched", [False, True])
def test_a_mask_that_only_steps_give_is_not_passed_over(batched):
    class Late(odd.Pays):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.ones(2, bool)}

    with pytest.raises(RunError, match="missing from the first reset"):
        ppo.train(tiny_args(ppo), env=(lambda num_envs: SyncVectorEnv([Late] * num_envs)) if batched else Late)


def test_a_mask_that_is_turned_off_is_mentioned(capsys):
    with pytest.raises(RunError, match="illegal"):
        run(ppo, mask_actions=False)
    assert "does not apply it" in capsys.readouterr().err


def test_the_exported_file_takes_the_mask_last():
    runtime = pytest.importorskip("onnxruntime", reason="needs the export extra")
    export.export(export.Args(run_dir=str(run(ppo_qrnn, rnn="gru")), env_id="odd:Masked", named_inputs=True))
    session = runtime.InferenceSession("policy.onnx")
    noise, state, mask = session.get_inputs()
    feed = {noise.name: np.zeros((5, 3), np.float32), state.name: np.zeros((5, state.shape[1]), np.float32)}
    assert session.run(["action"], feed | {"action_mask": np.eye(5, dtype=bool)})[0].tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(Exception, match="no legal action"):
        session.run(["action"], feed | {mask.name: np.zeros((5, 5), bool)})
