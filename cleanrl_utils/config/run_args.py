"""The flags that support code acts on: the task, starting and stopping, hardware, evaluation and logging."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from cleanrl_utils.config import rules
from cleanrl_utils.config.rules import (
    FREE,
    INHERITED,
    RECORD,
    RUN,
    TASK,
    FiniteFloat,
    Fraction,
    Hardware,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

T = TypeVar("T")
Task = Annotated[T, TASK]
Control = Annotated[T, RUN, FREE]
Saving = Annotated[T, rules.SAVING, FREE]
Watching = Annotated[T, rules.WATCHING, FREE]
FrameCount = Annotated[int, rules.Range("from 1 to 10,000", lambda value: 1 <= value <= 10_000)]


def laid_over(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of an environment's arguments. Where both have a dict under one key, its entries are kept too."""
    merged = {**below, **above}
    for key in below.keys() & above.keys():
        if isinstance(below[key], Mapping) and isinstance(above[key], Mapping):
            merged[key] = laid_over(below[key], above[key])
    return merged


class _RemembersWhatWasPassed:
    """A value that was passed overrides a config file's or a resumed run's, even where it equals the default."""

    __slots__ = ("_given",)  # not in vars(args), which people log
    _given: frozenset[str]

    def __new__(cls, *_: Any, **values: Any) -> Self:
        self = super().__new__(cls)
        is_a_copy = values.keys() >= {each.name for each in dataclasses.fields(cls) if each.init}  # type: ignore[arg-type]
        self._given = frozenset(() if is_a_copy else values)  # dataclasses.replace passes every field
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            self._given |= {name}
        super().__setattr__(name, value)


@dataclass(kw_only=True)
class ScriptArgs(_RemembersWhatWasPassed):
    """What every script's `Args` builds on."""

    exp_name: Annotated[str, RUN] = ""  # name of the experiment
    seed: Annotated[int, RUN, rules.SEED] = 1  # seed of the weights, the actions and the environments
    config: Control[str | None] = None  # YAML, TOML or JSON file of flags; the command line overrides it
    resume: Control[str | None] = None  # run folder to go on with; needs no other flag
    init_from: Annotated[str | None, RUN] = None  # start from this run's policy, critic and normalisers
    target_return: Control[FiniteFloat | None] = None  # finish once the training return reaches this
    max_seconds: Control[PositiveFloat | None] = None  # finish after this much training time
    runs_dir: Control[str] = "runs"  # folder that holds the run folders
    tags: Control[tuple[str, ...]] = ()  # labels to find the run by; WANDB_TAGS adds more

    env_id: str = ""  # the environment
    env_kwargs: Task[dict[str, Any]] = field(default_factory=dict)  # JSON object passed to the environment
    eval_env_kwargs: Task[dict[str, Any]] = field(default_factory=dict)  # laid over those, in evaluations and videos
    max_episode_steps: Task[PositiveInt | None] = None  # time limit, in place of the environment's own
    wrappers: Task[dict[str, dict]] = field(default_factory=dict)  # dotted names, or JSON {"dotted.Name": {kwargs}}
    frame_stack: Annotated[FrameCount | None, TASK, INHERITED] = None  # observations seen at once; 1, or 4 on Atari
    critic_only_keys: Annotated[tuple[str, ...], TASK, INHERITED] = ()  # entries of a Dict that the actor never sees
    read_as: Annotated[tuple[str, ...], TASK, INHERITED] = ()  # an image's axes: hwc, chw or vector, or ENTRY=hwc
    success_at: Task[Literal["last", "any"]] = "last"  # the steps at which info's is_success or success counts
    vector_env: Task[bool | None] = None  # use a vector_entry_point; auto: if not Gymnasium's

    total_timesteps: PositiveInt = 0  # environment steps to train for
    num_envs: PositiveInt = 1  # environments stepped side by side
    num_steps: PositiveInt = 1  # steps of each environment in a rollout
    num_minibatches: PositiveInt = 1  # gradient steps in an epoch
    update_epochs: PositiveInt = 1  # passes over each rollout

    cuda: Hardware[bool] = True  # use a CUDA GPU: by default if the work is large enough, and always if given
    device: Hardware[Annotated[str | None, rules.AUTO]] = None  # a torch device, such as cuda:1; overrides --cuda
    num_threads: Hardware[PositiveInt | None] = None  # cores that the run may use; by default 4, or one for 4 envs
    torch_deterministic: Hardware[bool] = True  # keep cuDNN to its deterministic algorithms

    eval_interval: Saving[NonNegativeInt] = 0  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: Saving[NonNegativeInt] = 10  # episodes in an evaluation; 0 turns evaluation off
    eval_max_steps: Saving[PositiveInt | None] = None  # cap on their length; by default the time limit, or else 10,000
    checkpoint_interval: Saving[NonNegativeInt | None] = None  # steps between saves; by default a minute; 0: at the end
    save_model: Saving[bool] = False  # also write the bare weights to {exp_name}.cleanrl_model
    upload_model: Saving[bool] = False  # publish the last checkpoint on the Hugging Face Hub
    hf_entity: Saving[str] = ""  # Hugging Face user or organisation; by default the one logged in

    log_info: Watching[tuple[str, ...]] = ()  # keys of the environment's info, logged as a rollout's means
    track: Watching[bool] = False  # log to Weights & Biases as well
    wandb_project_name: Watching[str] = "cleanRL"  # W&B project
    wandb_entity: Watching[str | None] = None  # W&B team
    wandb_group: Watching[str | None] = None  # W&B group
    capture_video: Watching[bool] = False  # record evaluation clips in videos/{run name}
    video_clips: Watching[PositiveInt] = 3  # clips in a run, evenly spaced, the last at the end
    video_size: Watching[Annotated[int, rules.FRAME_SIZE]] = 256  # longest side of a frame, in pixels
    video_stride: Watching[PositiveInt | None] = None  # steps between frames; by default about 15 frames a second
    video_max_frames: Watching[PositiveInt] = 120  # cap on the frames in a clip

    # each flag that was left on auto, and what it became
    automatic: Annotated[dict[str, Any], RECORD, FREE] = field(default_factory=dict, compare=False, repr=False)
    render_mode: Annotated[str | None, RECORD, FREE] = None  # rgb_array for the environment that a video is drawn from

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def minibatch_size(self) -> int:
        return self.batch_size // self.num_minibatches

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size


@dataclass(kw_only=True)
class SimulatorArgs(ScriptArgs):
    """For a script that can use the batched simulators."""

    env_backend: Task[Literal["gymnasium", "envpool", "playground"]] = "gymnasium"  # the simulator that steps the task
    match_gymnasium: Annotated[bool, TASK, INHERITED] = True  # EnvPool: observe what Gymnasium does
    batch_mode: Hardware[Literal["vmap", "parallel"]] = "vmap"  # Playground: one jitted batch, or one for each worker
    playground_assets: Annotated[str | None, TASK, FREE] = None  # Playground: a Menagerie folder, for its download


@dataclass(kw_only=True)
class PixelArgs(ScriptArgs):
    """For a script that can learn Atari games."""

    repeat_action_probability: Task[Fraction | None] = None  # sticky actions; by default the id's own: 0, or 0.25 in v5
    picture_interval: Watching[NonNegativeInt] = 0  # steps between pictures of what the network sees; 0 draws none
    bfloat16: Hardware[bool | None] = None  # run the convolutions in bfloat16; by default on a CPU that is fast at it


# The keys of a stored config that a comparison ignores. It has no script to ask, so `compile` is added by name.
BOOKKEEPING = {"compile"} | {
    name for cls in (SimulatorArgs, PixelArgs) for name, found in rules.flag_rules(cls).items() if FREE in found
}
