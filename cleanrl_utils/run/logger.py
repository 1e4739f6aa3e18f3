"""Send a run's numbers, pictures and videos to TensorBoard and, with --track, to Weights & Biases."""

import io
import shlex
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cleanrl_utils.base.errors import RunError, UsageError, first_line, warn
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.vector import Episode
from cleanrl_utils.store.events import FINAL_RETURNS, EventWriter

if TYPE_CHECKING:
    from PIL.Image import Image

UPLOAD_SECONDS = 120  # for W&B to take what is left when a run ends, unless WANDB_FINISH_TIMEOUT says otherwise


def check_wandb(args: ScriptArgs) -> None:
    """Make sure that --track can work, before there is a run folder."""
    import wandb

    if any(not 1 <= len(tag) <= 64 for tag in args.tags):
        raise UsageError("W&B takes tags of 1 to 64 characters. Shorten --tags or WANDB_TAGS.")
    try:
        wandb.Settings(project=args.wandb_project_name)
        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            wandb.login()
    except wandb.errors.Error as error:
        raise UsageError(
            f"--track cannot use W&B ({first_line(error)}) Set WANDB_API_KEY, or set WANDB_MODE=offline to sync later."
        ) from None


class Logger:
    def __init__(self, folder: Path, step: int, args: ScriptArgs, config: dict[str, Any], run_id: str) -> None:
        self._events = EventWriter(folder, step)
        self._wandb: Any = None
        if args.track:
            import wandb

            seconds = wandb.setup().settings.finish_timeout or UPLOAD_SECONDS
            try:
                self._wandb = wandb.init(
                    settings=wandb.Settings(finish_timeout=seconds, finish_timeout_raises=True),
                    project=args.wandb_project_name,
                    entity=args.wandb_entity,
                    group=args.wandb_group,
                    tags=args.tags,
                    name=folder.name,
                    id=run_id,
                    resume="allow" if step else None,
                )
            except wandb.errors.Error as error:
                raise RunError(f"W&B refused the run ({first_line(error)}). Check the --wandb flags.") from None
            self._wandb.config.update(config, allow_val_change=True)
            self._wandb.define_metric("*", step_metric="global_step")

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        for tag, value in values.items():
            self._events.scalar(tag, value, step)
        if self._wandb:
            self._wandb.log({**values, "global_step": step})

    def episodes(self, episodes: list[Episode], since_step: int, with_success: bool) -> None:
        for episode in episodes:
            values = {"charts/episodic_return": episode.total_reward, "charts/episodic_length": episode.length}
            if with_success:
                values["charts/success_rate"] = episode.success or 0.0
            self.scalars(values, since_step + episode.step)

    def final_returns(self, returns: list[float], step: int) -> None:
        for index, value in enumerate(returns):
            self._events.scalar(FINAL_RETURNS, value, index)
            if self._wandb:
                self._wandb.log({FINAL_RETURNS: value, "global_step": step})

    def image(self, tag: str, image: "Image", step: int) -> None:
        png = io.BytesIO()
        image.save(png, "PNG")
        self._events.image(tag, png.getvalue(), image.size, step)
        if self._wandb:
            import wandb

            self._wandb.log({tag: wandb.Image(image), "global_step": step})

    def video(self, path: Path, step: int) -> None:
        if self._wandb:
            import wandb

            self._wandb.log({"videos": wandb.Video(str(path), format="mp4"), "global_step": step})

    def flush(self, to_disk: bool = False) -> None:
        self._events.flush(to_disk)

    def close(self, summary: dict[str, Any]) -> None:
        with suppress(OSError):  # a full disk has been reported by the write that met it
            self._events.close()
        if self._wandb:
            advice = (
                f"W&B may lack the end of this run. To send it: wandb sync {shlex.quote(self._wandb.settings.sync_dir)}"
            )
            try:
                self._wandb.summary.update(summary)
                self._wandb.finish(exit_code=int(summary["status"] != "finished"))
            except TimeoutError:
                warn(advice)
            except KeyboardInterrupt:
                warn(advice)
                # W&B's service still owes an answer. If we hang up first, it misses its order to end, and exit waits.
                time.sleep(1)
                raise
