"""Tasks for MuJoCo robots, stepped as one batch. `Robot` is the class to build on."""

from cleanrl_utils.robots.robot import Robot

__all__ = ["Robot"]
