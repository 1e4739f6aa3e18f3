"""Publish a run's checkpoint and a model card on the Hugging Face Hub."""

import json
import re
import shlex
from pathlib import Path

from cleanrl_utils.base.errors import RunError, UsageError, first_line, import_extra, warn
from cleanrl_utils.base.markup import code_block
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.store.checkpoint import Checkpoint, checkpoint_path, load_checkpoint


def check_login() -> None:
    hub = import_extra("huggingface_hub", "hub")
    if not hub.get_token():
        raise UsageError("--upload-model needs a Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
    try:
        token = hub.HfApi().whoami().get("auth", {}).get("accessToken", {})
    except Exception as error:  # the Hub may be back by the end of the run
        if getattr(getattr(error, "response", None), "status_code", None) == 401:
            raise UsageError("the Hugging Face Hub refuses your token. Run `hf auth login`, or set HF_TOKEN.") from None
        warn(f"The Hugging Face token could not be checked ({first_line(error)}), so the upload may fail.")
        return
    if token.get("role") == "read":
        raise UsageError("--upload-model needs a Hugging Face token that may write, and this one may only read.")


def model_card(checkpoint: Checkpoint) -> str:
    config, metrics = checkpoint["config"], checkpoint["metrics"]
    results = {"env_id": config["env_id"], "steps": checkpoint["global_step"]}
    results |= {name: metrics.get(name) for name in ("train_return", "eval_return", "eval_return_std")}
    command = ["python", "-m", "cleanrl_utils.evaluate", "checkpoint.pt", "--env-id", config["env_id"]]
    command += ["--wrappers", json.dumps(config["wrappers"])] if config["wrappers"] else []
    parts = [
        "---\nlibrary_name: cleanrl-ppo\npipeline_tag: reinforcement-learning\ntags:\n- ppo\n---",
        "# A PPO policy",
        "Trained with cleanrl-ppo. `train_return` is the mean of the last 100 training episodes, and `eval_return` "
        "that of deterministic episodes played at the end.",
        code_block(json.dumps(results, indent=2), "json"),
        "## Use",
        code_block(shlex.join(command), "sh"),
        "## Flags",
        code_block(json.dumps(config, indent=2), "json"),
    ]
    return "\n\n".join(parts) + "\n"


def upload(location: Path, args: ScriptArgs) -> str:
    """Publish to {hf_entity}/{env_id}-{exp_name}-seed{seed}, and return that name."""
    hub = import_extra("huggingface_hub", "hub")
    path, api = checkpoint_path(location), hub.HfApi()
    name = re.sub(r"[^A-Za-z0-9_]+", "-", f"{args.env_id}-{args.exp_name}").strip("-")[:80].rstrip("-")
    files = {"checkpoint.pt": path.read_bytes(), "README.md": model_card(load_checkpoint(path)).encode()}
    try:
        repository = f"{args.hf_entity or api.whoami()['name']}/{name}-seed{args.seed}"
        api.create_repo(repository, exist_ok=True)
        additions = [hub.CommitOperationAdd(file, data) for file, data in files.items()]
        api.create_commit(repository, additions, commit_message="Add a trained policy")
    except Exception as error:  # the client raises its own types, its HTTP library's and ValueError
        retry = f"python -m cleanrl_utils.export {shlex.quote(str(path))} --upload-model"
        raise RunError(f"the upload failed ({first_line(error)}). The run is safe. To try again: {retry}") from None
    return repository
