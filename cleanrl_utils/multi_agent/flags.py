"""The flags that say who shares a policy, what the critic reads, and who plays against whom."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from cleanrl_utils.config import rules
from cleanrl_utils.config.rules import Inherited
from cleanrl_utils.config.run_args import ScriptArgs

T = TypeVar("T")
Teams = Annotated[T, rules.Group(1, "teams and self-play")]
Critic = Literal["state", "all", "own"]


@dataclass(kw_only=True)
class GameArgs(ScriptArgs):
    """For a script that trains the agents of a PettingZoo game."""

    share_policy: Teams[Inherited[Literal["kind", "all", "none"]]] = "kind"  # kind: alike but for a number in the name
    agent_ids: Teams[Inherited[bool]] = True  # tell a shared policy which agent it acts for
    critic: Teams[Inherited[Critic | None]] = None  # it reads state(), all observations, or only the agent's own
    self_play: Teams[bool | None] = None  # train against earlier policies; by default if there are several sides
    sides: Teams[tuple[int, ...] | None] = None  # a number for each agent, equal for allies; by default by the rewards
