"""Export a trained policy to ONNX, with normalisation and action scaling inside, or publish its checkpoint.

python -m cleanrl_utils.export RUN_DIR --out policy.onnx
"""

import logging
import warnings
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cleanrl_utils.base.errors import RunError, UsageError, exit_on_error, first_line, import_extra
from cleanrl_utils.base.files import write_bytes
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.multi_agent.lineup import Lineup
from cleanrl_utils.policy import hub
from cleanrl_utils.policy.acting import StructuredPolicy
from cleanrl_utils.policy.deployed import Deployed, DeployedEntries, DeployedFlat
from cleanrl_utils.policy.evaluation import Moment, episode_seeds, play
from cleanrl_utils.policy.single_precision import to_float32
from cleanrl_utils.policy.trained import PolicyArgs, Trained, check_output, open_trained

TOLERANCE = 1e-5
STEPS_CHECKED = 100


@dataclass(kw_only=True)
class Args(PolicyArgs):
    """Export a trained policy to ONNX, or publish its checkpoint."""

    out: str | None = None  # the ONNX file; by default policy.onnx, or none with --upload-model
    overwrite: bool = False  # replace the file if it exists
    named_inputs: bool = False  # an input for each entry of a Dict observation, in place of one flat obs
    agent: str | None = None  # the agent of a game to export; by default each, to a file with its name
    upload_model: bool = False  # publish the checkpoint and a model card on the Hugging Face Hub
    hf_entity: str = ""  # Hugging Face user or organisation; by default the one logged in


def to_onnx(deployed: Deployed, inputs: dict[str, torch.Tensor]) -> bytes:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):  # they warn of packages that we do not use
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                deployed.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=deployed.output_names,
                dynamic_shapes=[({0: "batch"},) * len(inputs)],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RunError(f"this policy cannot be exported ({first_line(error.__cause__ or error)}).") from None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    to_float32(model.graph)
    deployed.annotate(model)
    return model.SerializeToString()


def largest_error(model: bytes, deployed: Deployed, inputs: dict[str, torch.Tensor]) -> float:
    """Between the file's actions under onnxruntime and ours, relative to the largest action where that is above 1."""
    session = import_extra("onnxruntime", "export").InferenceSession(model, providers=["CPUExecutionProvider"])
    feed = {entry.name: inputs[entry.name].numpy() for entry in session.get_inputs()}
    actions = [name for name in deployed.output_names if name != "next_state"]
    pairs = zip(session.run(actions, feed), map(np.asarray, deployed(*inputs.values())))
    return float(np.max([np.abs(theirs - own).max() / max(1, np.abs(own).max()) for theirs, own in pairs]))


def write_onnx(trained: Trained, args: Args) -> None:
    out = Path(args.out or "policy.onnx").expanduser()
    if out.suffix.lower() != ".onnx":
        raise UsageError(f"--out must end in .onnx, and {out.name} does not.")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "export")
    policy = trained.policy
    if isinstance(policy, Lineup):
        files = {out: policy.player(args.agent)} if args.agent else policy.files_for(out)
    elif args.agent:
        raise UsageError("--agent is for a run of ppo_multi_agent.py. Leave it out.")
    else:
        files = {out: policy}
    for path in files:
        check_output(path, args.overwrite)
    with closing(trained.make_env()) as env:
        moments = list(play(policy, env, episode_seeds(trained.args.seed, 1)[0], STEPS_CHECKED))
        interface = env.unwrapped.metadata.get("interface", {})
    for path, part in files.items():
        checkpoint, own = (part.checkpoint, part.own(moments)) if part is not policy else (trained.checkpoint, moments)
        deployed: DeployedEntries | DeployedFlat
        if isinstance(part, StructuredPolicy):  # its inputs are always named
            deployed = DeployedEntries(part, checkpoint)
        else:
            deployed = DeployedFlat(part, checkpoint, args.named_inputs)
        deployed.interface = interface
        _write(path, deployed, own)


def _write(out: Path, deployed: DeployedEntries | DeployedFlat, moments: list[Moment]) -> None:
    inputs = deployed.inputs_from(moments)
    model = to_onnx(deployed, inputs)
    if not (difference := largest_error(model, deployed, inputs)) <= TOLERANCE:
        raise RunError(f"the exported actions differ from the policy's by {difference:.1e}, so nothing was written.")
    write_bytes(out, model)
    shapes = ", ".join(f"{name} [{', '.join(['batch', *map(str, x.shape[1:])])}]" for name, x in inputs.items())
    print(f"Wrote {out}. It takes {shapes}. On {len(moments)} steps, its largest error is {difference:.1e}.")
    for note in deployed.notes():
        print(note)


def export(args: Args) -> None:
    if args.upload_model:
        hub.check_login()
    trained = open_trained(args)
    if args.out or not args.upload_model:
        write_onnx(trained, args)
    if args.upload_model:
        trained.args.hf_entity = args.hf_entity
        print(f"Uploaded to {hub.upload(Path(args.run_dir), trained.args)}")


if __name__ == "__main__":
    with exit_on_error():
        export(parse_flags(Args))
