"""Record MuJoCo episodes in the form that the viewer replays.

The page gets no model file. For each episode it gets a skeleton written from the compiled model, with only the bodies,
joints and the places of the shapes. That works for every source of models, needs no assets, loads in any MuJoCo
version, and holds whatever the task moved or resized at its reset.
"""

import base64
import dataclasses
from contextlib import closing
from typing import Any
from xml.etree import ElementTree

import numpy as np

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.envs.drawing import mujoco_simulation
from cleanrl_utils.envs.registry import is_known
from cleanrl_utils.policy.evaluation import episode_seeds, play, step_cap
from cleanrl_utils.policy.trained import Trained
from cleanrl_utils.policy.video import steps_per_second

Replay = dict[str, Any]
JOINTS = ["free", "ball", "slide", "hinge"]
SHAPES = ["plane", "hfield", "sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh", "mesh"]
VISIBLE_GROUPS = 3  # MuJoCo's own viewer shows groups 0 to 2


def _numbers(values: Any) -> str:
    return " ".join(map(repr, np.ravel(values).astype(float).tolist()))


def _packed(values: Any, dtype: str) -> str:
    return base64.b64encode(np.asarray(values, dtype).tobytes()).decode()


def skeleton(model: Any, data: Any) -> str:
    """MJCF with the model's kinematics. Geoms and sites keep their numbers, and their poses as `data` has them."""
    import mujoco

    root = ElementTree.Element("mujoco")
    ElementTree.SubElement(root, "compiler", angle="radian", alignfree="false")
    bodies = [ElementTree.SubElement(root, "worldbody")]
    for index in range(1, model.nbody):
        pose = {"pos": _numbers(model.body_pos[index]), "quat": _numbers(model.body_quat[index])}
        mocap = "true" if model.body_mocapid[index] >= 0 else "false"
        bodies.append(ElementTree.SubElement(bodies[model.body_parentid[index]], "body", pose, mocap=mocap))
        ElementTree.SubElement(bodies[-1], "inertial", pos="0 0 0", mass="1", diaginertia="1 1 1")
    for index in range(model.njnt):
        joint = {"type": JOINTS[model.jnt_type[index]], "pos": _numbers(model.jnt_pos[index])}
        if joint["type"] in ("slide", "hinge"):
            joint |= {"axis": _numbers(model.jnt_axis[index]), "ref": _numbers(model.qpos0[model.jnt_qposadr[index]])}
        ElementTree.SubElement(bodies[model.jnt_bodyid[index]], "joint", joint, armature="1")
    for kind in ("geom", "site"):
        places = getattr(model, f"{kind}_bodyid"), getattr(data, f"{kind}_xpos"), getattr(data, f"{kind}_xmat")
        for body, position, rotation in zip(*places):
            to_body, quaternion = data.xmat[body].reshape(3, 3).T, np.empty(4)
            mujoco.mju_mat2Quat(quaternion, (to_body @ rotation.reshape(3, 3)).ravel())
            pose = {"pos": _numbers(to_body @ (position - data.xpos[body])), "quat": _numbers(quaternion)}
            inert = {"contype": "0", "conaffinity": "0"} if kind == "geom" else {}
            ElementTree.SubElement(bodies[body], kind, pose | inert, size="0.01")
    return ElementTree.tostring(root, encoding="unicode")


def _colour(model: Any, rgba: np.ndarray, material: int) -> list[float]:
    """A shape's own colour wins over its material's unless it is the default grey. A texture gives its mean."""
    if material < 0 or not np.allclose(rgba, [0.5, 0.5, 0.5, 1]):
        return rgba.tolist()
    colour = model.mat_rgba[material].astype(float)
    if (texture := model.mat_texid[material, 1]) >= 0 and (channels := model.tex_nchannel[texture]) >= 3:
        size = model.tex_width[texture] * model.tex_height[texture] * channels
        colour[:3] *= model.tex_data[model.tex_adr[texture] :][:size].reshape(-1, channels)[:, :3].mean(0) / 255
    return colour.tolist()


def shapes(model: Any, meshes: dict[str, Any]) -> list[dict[str, Any]]:
    """What to draw for each visible geom and site. The meshes that they use are added to `meshes`."""
    drawn = []
    for kind in ("geom", "site"):
        columns = (getattr(model, f"{kind}_{name}") for name in ("type", "size", "rgba", "matid", "group"))
        for index, (number, size, rgba, material, group) in enumerate(zip(*columns)):
            colour = _colour(model, rgba, material)
            if group >= VISIBLE_GROUPS or colour[3] == 0:
                continue
            shape = {"kind": kind, "index": index, "type": SHAPES[number], "size": size.tolist(), "rgba": colour}
            if shape["type"] == "mesh":
                shape["mesh"] = str(mesh := getattr(model, f"{kind}_dataid")[index])
                vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
                faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
                meshes.setdefault(str(mesh), {"vertices": _packed(vertices, "<f4"), "faces": _packed(faces, "<u4")})
            elif shape["type"] == "hfield":
                field = model.hfield(model.geom_dataid[index])
                rows, width = field.data.shape
                shape |= {"size": field.size.tolist(), "grid": [width, rows], "heights": _packed(field.data, "<f4")}
            drawn.append(shape)
    return drawn


def _posed(model: Any, data: Any) -> Any:
    """A copy of the pose with its kinematics worked out. The simulation's own data is left alone."""
    import mujoco

    copy = mujoco.MjData(model)
    copy.qpos[:], copy.mocap_pos[:], copy.mocap_quat[:] = data.qpos, data.mocap_pos, data.mocap_quat
    mujoco.mj_kinematics(model, copy)
    return copy


def record_replay(trained: Trained, episodes: int, max_steps: int | None, deterministic: bool) -> Replay:
    args = trained.args
    replay: Replay = {"title": f"{args.env_id}: {args.exp_name}", "meshes": {}, "episodes": []}
    if getattr(args, "env_backend", None) == "envpool" and is_known(args.env_id):  # it keeps its simulation to itself
        args = dataclasses.replace(args, env_backend="gymnasium")
    with closing(trained.make_env(args)) as env:
        if mujoco_simulation(env) is None:
            raise UsageError(f"a 3D view needs a MuJoCo model, and {args.env_id} gives none. Try --out policy.mp4.")
        replay["dt"] = 1 / steps_per_second(env)
        for seed in episode_seeds(args.seed, episodes):
            episode: dict[str, Any] = {}
            poses, rewards = [], []
            for moment in play(trained.policy, env, seed, step_cap(env, max_steps), deterministic):
                model, data = mujoco_simulation(env)  # type: ignore[misc]
                if moment.step == 0:
                    episode = {"xml": skeleton(model, _posed(model, data)), "shapes": shapes(model, replay["meshes"])}
                    moving = np.flatnonzero(model.body_weldid)  # follow the first body that has a joint
                    episode["follow"] = int(next((body for body in moving if model.body_jntnum[body]), 0))
                poses.append(np.concatenate([data.qpos, data.mocap_pos.ravel(), data.mocap_quat.ravel()]))
                rewards.append(moment.reward)
            replay["episodes"].append(episode | {"poses": _packed(poses, "<f8"), "rewards": rewards})
    return replay
