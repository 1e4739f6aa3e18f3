"""Show what a policy does: as a video, a 3D page, a notebook, or pictures of what its convolutions see.

python -m cleanrl_utils.render RUN_DIR --out policy.mp4
"""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cleanrl_utils.base.errors import UsageError, exit_on_error
from cleanrl_utils.base.files import replacing, write_bytes
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.config import rules
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.policy import video
from cleanrl_utils.policy.pictures import draw_pictures
from cleanrl_utils.policy.trained import PolicyArgs, check_output, open_trained
from cleanrl_utils.viewer import notebook
from cleanrl_utils.viewer.page import build_page
from cleanrl_utils.viewer.replay import record_replay


@dataclass(kw_only=True)
class Args(PolicyArgs):
    """Show what a trained policy does."""

    out: str = "policy.mp4"  # .mp4 or .gif (video), .html or .ipynb (3D, for MuJoCo), .png (what a CNN sees)
    overwrite: bool = False  # replace the file if it exists
    episodes: rules.PositiveInt = 1  # episodes to show
    deterministic: bool = True  # take the likeliest action; --no-deterministic samples
    max_steps: rules.PositiveInt | None = None  # cap on an episode; by default the run's own
    video_size: Annotated[int, rules.FRAME_SIZE] = 480  # longest side of a video frame, in pixels
    video_stride: rules.PositiveInt | None = None  # steps between video frames; by default about 15 frames a second
    rollout_mode: Literal["saved", "live"] = "saved"  # a notebook embeds the episodes, or plays them when it is run


def render(args: Args) -> list[Path]:
    out = Path(args.out).expanduser()
    kind = out.suffix.lower()
    if kind not in (".mp4", ".gif", ".html", ".ipynb", ".png"):
        raise UsageError(f"--out must end in .mp4, .gif, .html, .ipynb or .png, and {out.name} does not.")
    if args.rollout_mode == "live" and kind != ".ipynb":
        raise UsageError("--rollout-mode live is for notebooks. Give an --out that ends in .ipynb.")
    trained = open_trained(args)
    cap = args.max_steps or trained.args.eval_max_steps
    trained.args.eval_max_steps = cap
    trained.args.video_size, trained.args.video_stride = args.video_size, args.video_stride
    pictures = {name: out.with_stem(f"{out.stem}-{name}") for name in ("activations", "importance")}
    paths = list(pictures.values()) if kind == ".png" else [out]
    for path in paths:
        check_output(path, args.overwrite)

    with own_random_streams(trained.args.seed):
        if kind == ".png":
            with closing(trained.make_env()) as env:
                for name, image in draw_pictures(trained.policy, env, trained.args.seed).items():
                    with replacing(pictures[name]) as temporary:
                        image.save(temporary)
        elif kind == ".html":
            write_bytes(out, build_page(record_replay(trained, args.episodes, cap, args.deterministic)).encode())
        elif kind == ".ipynb":
            live = args.rollout_mode == "live"
            write_bytes(out, notebook.build(trained, args, args.episodes, cap, args.deterministic, live).encode())
        else:
            with closing(video.open_camera(trained.make_env, trained.args)) as env:
                video.record(trained.policy, env, out, trained.args, args.episodes, deterministic=args.deterministic)
    return paths


if __name__ == "__main__":
    with exit_on_error():
        print("Wrote", *render(parse_flags(Args)))
