<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>

  <default>
    <joint axis="0 1 0" armature="0.01" damping="0.1"/>
    <geom type="capsule" conaffinity="0" rgba="0.25 0.27 0.3 1"/>  <!-- its parts touch the ground, not each other -->
    <position kp="40" kv="1" forcerange="-28 28" inheritrange="1"/>
    <default class="roll"><joint axis="1 0 0" range="-0.7 0.7"/></default>
    <default class="pitch"><joint range="-0.8 2.4"/></default>
    <default class="knee"><joint range="-2.6 -0.6"/></default>
    <default class="hip"><geom size="0.04" mass="0.6" contype="0"/></default>
    <default class="thigh"><geom size="0.022" fromto="0 0 0 0 0 -0.2" mass="0.7" rgba="0.95 0.55 0.15 1"/></default>
    <default class="shin"><geom size="0.013" fromto="0 0 0 0 0 -0.2" mass="0.15" contype="0"/></default>
    <default class="foot"><geom type="sphere" size="0.022" pos="0 0 -0.2" mass="0.05"/></default>
  </default>

  <worldbody>
    <body name="trunk" pos="0 0 0.5">
      <freejoint/>
      <geom type="box" size="0.21 0.07 0.045" mass="5.5" rgba="0.95 0.55 0.15 1"/>
      <geom type="box" size="0.035 0.05 0.025" pos="0.235 0 0.025" mass="0.3" contype="0"/>
      <body name="front_left_hip" pos="0.19 0.06 0">
        <joint name="front_left_roll" class="roll"/>
        <geom class="hip" fromto="0 0 0 0 0.05 0"/>
        <body name="front_left_thigh" pos="0 0.07 0">
          <joint name="front_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_left_shin" pos="0 0 -0.2">
            <joint name="front_left_knee" class="knee"/>
            <geom class="shin"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.19 -0.06 0">
        <joint name="front_right_roll" class="roll"/>
        <geom class="hip" fromto="0 0 0 0 -0.05 0"/>
        <body name="front_right_thigh" pos="0 -0.07 0">
          <joint name="front_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_right_shin" pos="0 0 -0.2">
            <joint name="front_right_knee" class="knee"/>
            <geom class="shin"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.19 0.06 0">
        <joint name="rear_left_roll" class="roll"/>
        <geom class="hip" fromto="0 0 0 0 0.05 0"/>
        <body name="rear_left_thigh" pos="0 0.07 0">
          <joint name="rear_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_left_shin" pos="0 0 -0.2">
            <joint name="rear_left_knee" class="knee"/>
            <geom class="shin"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.19 -0.06 0">
        <joint name="rear_right_roll" class="roll"/>
        <geom class="hip" fromto="0 0 0 0 -0.05 0"/>
        <body name="rear_right_thigh" pos="0 -0.07 0">
          <joint name="rear_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_right_shin" pos="0 0 -0.2">
            <joint name="rear_right_knee" class="knee"/>
            <geom class="shin"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position name="front_left_roll" joint="front_left_roll"/>
    <position name="front_left_pitch" joint="front_left_pitch"/>
    <position name="front_left_knee" joint="front_left_knee"/>
    <position name="front_right_roll" joint="front_right_roll"/>
    <position name="front_right_pitch" joint="front_right_pitch"/>
    <position name="front_right_knee" joint="front_right_knee"/>
    <position name="rear_left_roll" joint="rear_left_roll"/>
    <position name="rear_left_pitch" joint="rear_left_pitch"/>
    <position name="rear_left_knee" joint="rear_left_knee"/>
    <position name="rear_right_roll" joint="rear_right_roll"/>
    <position name="rear_right_pitch" joint="rear_right_pitch"/>
    <position name="rear_right_knee" joint="rear_right_knee"/>
  </actuator>

  <keyframe>
    <key name="standing" qpos="0 0 0.3 1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/>
  </keyframe>
</mujoco>
