"""The 3D page in a real browser with no network, and the notebooks in a real kernel."""

import html
import re
import shutil
from pathlib import Path

import mujoco
import numpy as np
import pytest
from helpers import refusal, tiny_run
from PIL import Image

from cleanrl_utils import render
from cleanrl_utils.base.errors import RunError
from cleanrl_utils.envs.drawing import mujoco_simulation
from cleanrl_utils.policy.evaluation import episode_seeds, play
from cleanrl_utils.policy.trained import PolicyArgs, open_trained
from cleanrl_utils.viewer import packages, replay

NASTY = """</script><img src=x onerror="window.hacked=1"> '$title"""
needs_npm = pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs the browser-tests extra")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = ["--enable-unsafe-swiftshader", "--disable-quic", "--disable-background-networking", "--disable-sync"]
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*flags, "--disable-component-update"])


@pytest.fixture
def page(browser):
    context = browser.new_context(offline=True, viewport={"width": 640, "height": 480})
    context.set_default_timeout(120_000)
    yield context.new_page()
    context.close()


def show(page, folder, **flags):
    if folder:
        render.render(render.Args(run_dir=str(folder), out="x.html", **flags))
    page.goto(Path("x.html").absolute().as_uri())
    page.wait_for_function("document.getElementById('message').textContent != 'Loading...'")
    assert page.text_content("#message") == ""


def scrub(page, step):
    page.locator("#scrub").fill(str(step))


def python_poses(folder, episode, step):
    trained = open_trained(PolicyArgs(run_dir=str(folder)))
    env = trained.make_env()
    assert list(play(trained.policy, env, episode_seeds(1, episode + 1)[episode], step))[-1].step == step
    model, data = mujoco_simulation(env)
    mujoco.mj_kinematics(model, data)
    poses = {
        kind: np.hstack([getattr(data, f"{kind}_xpos"), getattr(data, f"{kind}_xmat")]) for kind in ("geom", "site")
    }
    return poses


@needs_npm
@pytest.mark.parametrize(
    "flags",
    [
        {"env_id": "Humanoid-v4"},
        {"env_id": "Reacher-v5"},
        {"env_id": "dm_control/reacher-easy-v0"},
        {"env_id": "dm_control/finger-turn_hard-v0"},
        {"env_id": "dm_control/dog-stand-v0"},
        {"env_id": "CartpoleBalance", "env_backend": "playground", "batch_mode": "parallel", "max_episode_steps": 7},
    ],
    ids=lambda flags: flags["env_id"],
)
def test_the_drawn_shapes_are_where_python_has_them(page, flags):
    if "env_backend" in flags:
        pytest.importorskip("mujoco_playground", reason="needs the playground extra")
    show(page, folder := tiny_run(total_timesteps=32, eval_episodes=0, **flags), episodes=2)
    page.select_option("#episode", "1")
    scrub(page, 7)
    drawn = page.evaluate(
        "player.stage.objects.children.map(o => [o.userData.kind, o.userData.index, o.matrix.elements])"
    )
    poses = python_poses(folder, 1, 7)
    assert len(drawn) >= 4
    for kind, index, elements in drawn:
        matrix = np.reshape(elements, (4, 4)).T
        np.testing.assert_allclose([*matrix[:3, 3], *matrix[:3, :3].ravel()], poses[kind][index], atol=1e-9)
    np.testing.assert_allclose(
        page.evaluate("Array.from(player.stage.data.geom_xpos)"), poses["geom"][:, :3].ravel(), atol=1e-9
    )


def test_the_skeleton_follows_mocap_bodies_and_every_kind_of_joint():
    model = mujoco.MjModel.from_xml_string("""<mujoco><worldbody>
        <body mocap="true" pos="1 2 3"><geom size="1" pos="0 1 0"/></body>
        <body euler="10 20 30"><freejoint/><geom size="1" pos="1 0 0"/><body pos="0 0 1">
            <joint type="ball" pos="0 1 0"/><geom size="1"/><body><joint ref="30" axis="1 1 0"/>
            <joint type="slide" ref="1"/><geom size="1" pos="1 1 1"/></body></body></body></worldbody></mujoco>""")
    copy = mujoco.MjModel.from_xml_string(replay.skeleton(model, replay._posed(model, data := mujoco.MjData(model))))
    for field in (data.qpos, data.mocap_pos, data.mocap_quat):
        field[:] = np.random.default_rng(0).normal(size=field.shape)
    np.testing.assert_allclose(replay._posed(copy, data).geom_xpos, replay._posed(model, data).geom_xpos, atol=1e-12)


@needs_npm
def test_the_controls_work_and_a_name_stays_text(page):
    show(page, tiny_run(env_id="HalfCheetah-v4", exp_name=NASTY, eval_episodes=0), max_steps=400, deterministic=False)
    assert page.text_content("h1") == f"HalfCheetah-v4: {NASTY}" and page.evaluate("window.hacked") is None
    page.wait_for_function("player.step > 3")
    page.click("#play")
    paused = page.evaluate("player.step")
    page.wait_for_timeout(300)
    assert page.evaluate("player.step") == paused and page.text_content("#play") == "Play"
    assert len(page.get_attribute("#curve", "points").split()) == 400 and "Apache License" in page.text_content("pre")

    def camera():
        return np.array(
            page.evaluate("[player.stage.camera.position.toArray(), player.stage.controls.target.toArray()]")
        )

    scrub(page, 0)
    start = camera()
    scrub(page, 300)
    moved = page.evaluate("player.stage.data.qpos[0] - player.stage.poses[0]")
    assert (camera() - start)[:, 0] == pytest.approx([moved] * 2) and "step 300 of 400" in page.text_content("#readout")
    page.uncheck("#follow")
    before = camera()
    scrub(page, 0)
    assert (camera() == before).all()
    page.check("#follow")
    page.mouse.move(300, 200), page.mouse.down(), page.mouse.move(400, 200), page.mouse.up()
    distance = np.linalg.norm(np.diff(start, axis=0))
    assert not np.allclose(camera(), start) and np.linalg.norm(np.diff(camera(), axis=0)) == pytest.approx(distance)
    page.mouse.wheel(0, -300)
    page.wait_for_function(f"player.stage.controls.getDistance() < {0.99 * distance}")
    page.locator("#scene").screenshot(path="scene.png")
    red, _, blue = np.asarray(Image.open("scene.png").convert("RGB"), int).T
    assert (red > blue + 20).mean() > 0.002  # the cheetah, on a blue floor
    page.select_option("#speed", "4")
    tick = (
        "() => { player.setPlaying(true); player.seek(0); player.before = 0; player.tick(100); return player.position }"
    )
    assert page.evaluate(tick) == pytest.approx(4 * 0.1 / 0.05)


@needs_npm
def test_without_npm_the_page_loads_the_same_files_from_a_cdn(page, monkeypatch, tmp_path, capsys):
    files = packages.package_files()
    by_url = {source["url"]: files[name] for name, source in packages.cdn_sources().items()}
    page.route(
        re.compile("^https://"),
        lambda route: route.fulfill(body=by_url[route.request.url], headers={"access-control-allow-origin": "*"}),
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(packages.shutil, "which", lambda name: None)
    show(page, tiny_run(env_id="InvertedPendulum-v5"))
    assert "needs the network" in capsys.readouterr().err and Path("x.html").stat().st_size < 100_000


def test_a_package_with_the_wrong_hash_is_refused(monkeypatch, tmp_path):
    npm = tmp_path / "npm"
    npm.write_text("#!/bin/sh\nmkdir package; touch package/mujoco.js package/mujoco.wasm; tar czf x.tgz package\n")
    npm.chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(packages.shutil, "which", lambda name: str(npm))
    with pytest.raises(RunError, match="wrong hash"):
        packages.package_files()


@needs_npm
@pytest.mark.parametrize("mode", ["saved", "live"])
def test_notebooks_execute_and_show_the_viewer(mode, page):
    nbclient = pytest.importorskip("nbclient", reason="needs the browser-tests extra")
    import nbformat

    folder = tiny_run(env_id="InvertedPendulum-v5", exp_name=NASTY)
    render.render(render.Args(run_dir=str(folder), out="sub/x.ipynb", rollout_mode=mode, episodes=2))
    assert ".mp4" in refusal(render.render, render.Args(run_dir=str(tiny_run()), out="y.ipynb", rollout_mode=mode))
    if mode == "saved":
        shutil.rmtree(folder)
    notebook = nbformat.read("sub/x.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": "sub"}}).execute()
    assert "<" not in notebook.cells[0].source and "</script>" in html.unescape(notebook.cells[0].source)
    frame = notebook.cells[-1].outputs[-1].data["text/html"]
    assert re.fullmatch(r"<iframe [^<>]*></iframe>", frame)
    page.set_content(frame)
    viewer = page.frames[1]
    viewer.wait_for_function("window.player")
    assert viewer.text_content("h1").endswith(NASTY) and viewer.locator("#episode option").count() == 2
