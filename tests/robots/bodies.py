"""Legged models of our own, with any number of legs and at any size."""

import math

SERVO = '<position joint="{joint}" kp="{kp}" kv="{kv}" inheritrange="1"/>'
MOTOR = '<motor joint="{joint}" gear="{torque}" ctrlrange="-1 1"/>'


def creature(legs, size=1.0, actuator=SERVO, sprawls=True, floor="", root="<freejoint/>", extra=""):
    """No keyframe, and no names but the joints'. Its legs stick out all round, or else hang straight down."""
    bodies, actuators = "", ""
    for leg in range(legs):
        angle = 2 * math.pi * (leg + 0.5) / legs
        if sprawls:
            axes, thigh, shin, turn = ("0 0 1", "0 1 0", "0 1 0"), (0.14, 0, 0.02), (0.04, 0, -0.22), angle
        else:
            axes, thigh, shin, turn = ("1 0 0", "0 1 0", "0 1 0"), (0, 0, -0.2), (0, 0, -0.2), 0
        thigh, shin = (" ".join(str(size * each) for each in link) for link in (thigh, shin))
        knee = "-1.2 1.2" if sprawls else "-2.5 0"
        bodies += f"""
        <body pos="{size * 0.2 * math.cos(angle)} {size * 0.16 * math.sin(angle)} 0" euler="0 0 {turn}">
          <joint name="a{leg}" axis="{axes[0]}"/><joint name="b{leg}" axis="{axes[1]}"/><geom fromto="0 0 0 {thigh}"/>
          <body pos="{thigh}"><joint name="c{leg}" axis="{axes[2]}" range="{knee}"/><geom fromto="0 0 0 {shin}"/></body>
        </body>"""
        for joint in "abc":
            gains = {"kp": 30 * size**4, "kv": 0.7 * size**4.5, "torque": 18 * size**4}
            actuators += actuator.format(joint=f"{joint}{leg}", **gains)
    return f"""<mujoco>
      <compiler angle="radian"/>
      <default>
        <joint range="-1.4 1.4" armature="{0.01 * size**5}"/><geom type="capsule" size="{0.02 * size}" conaffinity="0"/>
      </default>
      <worldbody>{floor}
        <body pos="0 0 {size}">{root}
          <geom type="ellipsoid" size="{0.2 * size} {0.15 * size} {0.05 * size}"/>{bodies}
        </body>
      </worldbody>
      <actuator>{actuators}</actuator>{extra}
    </mujoco>"""
