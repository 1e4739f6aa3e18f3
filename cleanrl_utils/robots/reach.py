"""`ArmReach-v0`: an arm with three joints brings its hand to a target. Copy this file to write a task of your own."""

import numpy as np

from cleanrl_utils.robots import Robot

ARM = """
<mujoco>
  <option timestep="0.01"/>
  <default>
    <joint axis="0 1 0" range="-140 140" armature="0.02"/>
    <geom type="capsule" size="0.03" contype="0" conaffinity="0" rgba="0.95 0.55 0.15 1"/>
    <motor ctrlrange="-30 30"/>
  </default>
  <worldbody>
    <light pos="0 -1 2"/>
    <geom type="plane" size="1 1 0.1" rgba="0.8 0.8 0.8 1"/>
    <body name="target" mocap="true" pos="0.4 0 0.2"><geom type="sphere" rgba="1 0.2 0.2 0.6"/></body>
    <body>
      <joint name="waist" axis="0 0 1" range="-90 90"/><geom fromto="0 0 0 0 0 0.15"/>
      <body pos="0 0 0.15">
        <joint name="shoulder" range="-45 90"/><geom fromto="0 0 0 0 0 0.3"/>
        <body pos="0 0 0.3">
          <joint name="elbow" range="-80 60"/><geom fromto="0 0 0 0.3 0 0"/>
          <site name="hand" pos="0.3 0 0" size="0.035" rgba="0.2 0.5 1 1"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="waist"/><motor joint="shoulder"/><motor joint="elbow"/></actuator>
</mujoco>
"""


class Reach(Robot):
    model = ARM
    max_episode_steps = 50
    mass = (0.7, 1.5)
    delay = (0.0, 0.02)
    near: float = 0.04  # metres from the target that count as a success

    sensor_noise = {"positions": 0.005, "velocities": 0.1}
    units = {"positions": "rad", "velocities": "rad/s", "to_target": "m, from the hand"}

    def start(self, ids: np.ndarray) -> None:
        self.sim.mocap_pos[ids, 0] = self.np_random.uniform([0.25, -0.25, 0.1], [0.45, 0.25, 0.4], (len(ids), 3))

    def to_target(self) -> np.ndarray:  # [envs, 3]
        return self.sim.mocap_pos[:, 0] - self.sim.site("hand").xpos

    def observe(self) -> dict[str, np.ndarray]:
        return {"positions": self.positions, "velocities": self.velocities, "to_target": self.to_target()}

    def observe_for_critic(self) -> dict[str, np.ndarray]:
        return {"masses": self.sim.expand("body_mass")}

    def rewards(self) -> dict[str, np.ndarray]:
        return {
            "distance": -np.linalg.norm(self.to_target(), axis=1),
            "speed": -0.001 * np.square(self.velocities).sum(1),
        }

    def succeeded(self) -> np.ndarray:
        return np.linalg.norm(self.to_target(), axis=1) < self.near
