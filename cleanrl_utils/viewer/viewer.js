// Replays recorded poses: MuJoCo's WASM build works out where each shape is, and three.js draws it.

const element = (id) => document.getElementById(id);
const sources = JSON.parse(element("sources").textContent);
const unbase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer;

async function load(name) {
  const { gzip, url, integrity } = sources[name];
  if (gzip) return new Response(new Blob([unbase64(gzip)]).stream().pipeThrough(new DecompressionStream("gzip")));
  return fetch(url, { integrity }).catch(() => {
    throw new Error(`this page needs the network, and ${url} did not load`);
  });
}

async function moduleUrl(name, imports = {}) {
  let code = await (await load(name)).text();
  for (const [path, url] of Object.entries(imports)) code = code.replaceAll(`from '${path}'`, `from '${url}'`);
  return URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
}

async function loadLibraries() {
  const threeUrl = await moduleUrl("three", { "./three.core.js": await moduleUrl("core") });
  const { OrbitControls } = await import(await moduleUrl("orbit", { three: threeUrl }));
  const { default: startMujoco } = await import(await moduleUrl("mujoco"));
  const wasmBinary = await (await load("wasm")).arrayBuffer();
  const mujoco = await startMujoco({ wasmBinary, locateFile: (file) => file });
  return { THREE: await import(threeUrl), OrbitControls, mujoco };
}

// MuJoCo's sizes are half-lengths, and its capsules and cylinders lie along z.
function geometryOf(THREE, shape, meshes) {
  const [x, y, z] = shape.size;
  switch (shape.type) {
    case "sphere": return new THREE.SphereGeometry(x, 24, 16);
    case "ellipsoid": return new THREE.SphereGeometry(1, 24, 16).scale(x, y, z);
    case "capsule": return new THREE.CapsuleGeometry(x, 2 * y, 8, 20).rotateX(Math.PI / 2);
    case "cylinder": return new THREE.CylinderGeometry(x, x, 2 * y, 28).rotateX(Math.PI / 2);
    case "box": return new THREE.BoxGeometry(2 * x, 2 * y, 2 * z);
    case "plane": return new THREE.PlaneGeometry(...[x, y].map((half) => (half && half < 20 ? 2 * half : 1000)), 40, 40);
    case "hfield": {
      const [columns, rows] = shape.grid;
      const geometry = new THREE.PlaneGeometry(2 * x, 2 * y, columns - 1, rows - 1);
      new Float32Array(unbase64(shape.heights)).forEach((height, i) => {
        geometry.attributes.position.setZ((rows - 1 - Math.floor(i / columns)) * columns + (i % columns), z * height);
      });
      geometry.computeVertexNormals();
      return geometry;
    }
    default: {
      const { vertices, faces } = meshes[shape.mesh];
      return new THREE.BufferGeometry()
        .setAttribute("position", new THREE.BufferAttribute(new Float32Array(unbase64(vertices)), 3))
        .setIndex(new THREE.BufferAttribute(new Uint32Array(unbase64(faces)), 1));
    }
  }
}

function chequered(THREE, { width, height }) {
  const canvas = Object.assign(document.createElement("canvas"), { width: 64, height: 64 });
  const context = canvas.getContext("2d");
  context.fillStyle = "#46586c";
  context.fillRect(0, 0, 64, 64);
  context.fillStyle = "#37475a";
  context.fillRect(0, 0, 32, 32);
  context.fillRect(32, 32, 32, 32);
  const texture = new THREE.CanvasTexture(canvas);
  const tile = Math.min(1, width / 4, height / 4);
  texture.repeat.set(width / tile, height / tile);
  const wrap = THREE.RepeatWrapping;
  return Object.assign(texture, { wrapS: wrap, wrapT: wrap, anisotropy: 4, colorSpace: THREE.SRGBColorSpace });
}

function objectOf(THREE, shape, meshes) {
  const geometry = geometryOf(THREE, shape, meshes);
  const [red, green, blue, opacity] = shape.rgba;
  const isPlane = shape.type === "plane";
  const look = isPlane
    ? { map: chequered(THREE, geometry.parameters) }
    : { color: new THREE.Color().setRGB(red, green, blue, THREE.SRGBColorSpace), flatShading: shape.type === "mesh" };
  const material = new THREE.MeshLambertMaterial({ ...look, opacity, transparent: opacity < 1 });
  const flags = { matrixAutoUpdate: false, castShadow: !isPlane && opacity === 1, receiveShadow: isPlane };
  return Object.assign(new THREE.Mesh(geometry, material), flags, { userData: shape });
}

class Stage {
  constructor({ THREE, OrbitControls, mujoco }) {
    Object.assign(this, { THREE, mujoco });
    this.renderer = new THREE.WebGLRenderer({ canvas: element("scene"), antialias: true });
    this.renderer.setPixelRatio(devicePixelRatio);
    this.renderer.shadowMap.enabled = true;
    this.camera = new THREE.PerspectiveCamera(40);
    this.camera.up.set(0, 0, 1);
    this.controls = new OrbitControls(this.camera, element("scene"));
    this.controls.addEventListener("change", () => (this.stale = true));
    this.sun = Object.assign(new THREE.DirectionalLight(0xffffff, 1.8), { castShadow: true });
    this.sun.shadow.mapSize.set(1024, 1024);
    const sky = new THREE.HemisphereLight(0xffffff, 0x445566, 1.6);
    sky.position.set(0, -0.4, 1);
    this.objects = new THREE.Group();
    this.scene = new THREE.Scene().add(sky, this.sun, this.sun.target, this.objects);
    this.scene.background = new THREE.Color(0x1d2530);
    new ResizeObserver(() => this.resize()).observe(element("stage"));
  }

  resize() {
    const { clientWidth, clientHeight } = element("stage");
    this.renderer.setSize(clientWidth, clientHeight, false);
    this.camera.aspect = clientWidth / clientHeight;
    this.camera.updateProjectionMatrix();
    this.stale = true;
  }

  open(episode, meshes) {
    this.data?.delete();
    this.model?.delete();
    for (const { geometry, material } of this.objects.children) [geometry, material, material.map].forEach((part) => part?.dispose());
    this.model = this.mujoco.MjModel.from_xml_string(episode.xml);
    this.data = new this.mujoco.MjData(this.model);
    this.poses = new Float64Array(unbase64(episode.poses));
    this.body = episode.follow;
    this.objects.clear().add(...episode.shapes.map((shape) => objectOf(this.THREE, shape, meshes)));
    this.focus = null;
    this.pose(0, false);
    this.frameScene();
  }

  // Aim at the shapes near the followed body, from far enough to see them all.
  frameScene() {
    const { THREE, camera } = this;
    const box = new THREE.Box3();
    for (const object of this.objects.children) {
      if (!["plane", "hfield"].includes(object.userData.type)) box.expandByObject(object);
    }
    box.intersect(new THREE.Box3().setFromCenterAndSize(this.focus, new THREE.Vector3(4, 4, 4)));
    const { center, radius } = box.isEmpty() ? { center: this.focus, radius: 1 } : box.getBoundingSphere(new THREE.Sphere());
    const extent = box.getSize(new THREE.Vector3());
    const isFlat = extent.z < 0.25 * Math.min(extent.x, extent.y); // such as a table top, best seen from above
    this.radius = radius;
    this.controls.target.copy(center);
    camera.position.set(0.35, -1, isFlat ? 1.4 : 0.35).setLength(3.8 * radius).add(center);
    Object.assign(camera, { near: radius / 20, far: 400 * radius });
    const reach = 3 * radius;
    Object.assign(this.sun.shadow.camera, { left: -reach, right: reach, top: reach, bottom: -reach, near: 0, far: 20 * radius });
    this.sun.shadow.camera.updateProjectionMatrix();
    this.scene.fog = new THREE.Fog(this.scene.background, 10 * radius, 60 * radius);
    this.controls.update();
    this.resize();
  }

  pose(step, follow) {
    const { model, data } = this;
    let offset = step * (model.nq + 7 * model.nmocap);
    for (const field of [data.qpos, data.mocap_pos, data.mocap_quat]) {
      if (field?.length) field.set(this.poses.subarray(offset, (offset += field.length)));
    }
    this.mujoco.mj_kinematics(model, data);
    const places = { geom: [data.geom_xpos, data.geom_xmat], site: [data.site_xpos, data.site_xmat] };
    for (const object of this.objects.children) {
      const { kind, index } = object.userData;
      const p = places[kind][0].subarray(3 * index), r = places[kind][1].subarray(9 * index);
      object.matrix.set(r[0], r[1], r[2], p[0], r[3], r[4], r[5], p[1], r[6], r[7], r[8], p[2], 0, 0, 0, 1);
      object.matrixWorldNeedsUpdate = true;
    }
    const focus = new this.THREE.Vector3().fromArray(data.xpos, 3 * this.body);
    if (follow && this.focus) {
      const shift = focus.clone().sub(this.focus).setZ(0); // a camera that bobbed with the body would be hard to watch
      this.camera.position.add(shift);
      this.controls.target.add(shift);
    }
    if (follow || !this.focus) this.focus = focus;
    this.stale = true;
  }

  draw() {
    if (!this.stale) return;
    this.stale = false;
    this.sun.target.position.copy(this.controls.target);
    this.sun.position.set(1, -2, 5).multiplyScalar(this.radius).add(this.controls.target);
    this.renderer.render(this.scene, this.camera);
  }
}

class Player {
  constructor(stage, replay) {
    Object.assign(this, { stage, replay });
    replay.episodes.forEach(({ rewards }, index) => {
      const total = rewards.reduce((sum, reward) => sum + reward);
      element("episode").add(new Option(`${index + 1}: return ${total.toFixed(1)}`, index));
    });
    element("episode").onchange = () => this.open(Number(element("episode").value));
    element("play").onclick = () => this.setPlaying(!this.playing);
    element("follow").onchange = () => this.show(this.step);
    element("scrub").oninput = () => {
      this.setPlaying(false);
      this.seek(Number(element("scrub").value));
    };
    this.open(0);
    this.setPlaying(true);
    stage.renderer.setAnimationLoop((now) => this.tick(now));
  }

  open(index) {
    const episode = this.replay.episodes[index];
    this.rewards = episode.rewards;
    this.last = element("scrub").max = this.rewards.length - 1;
    this.stage.open(episode, this.replay.meshes);
    const earned = this.rewards.slice(1);
    const low = earned.reduce((a, b) => Math.min(a, b)), high = earned.reduce((a, b) => Math.max(a, b));
    const height = (reward) => (high > low ? 0.95 - (0.9 * (reward - low)) / (high - low) : 0.5);
    element("curve").setAttribute("points", earned.map((reward, i) => `${(i + 1) / this.last},${height(reward)}`).join(" "));
    this.seek(0);
  }

  setPlaying(playing) {
    this.playing = playing;
    element("play").textContent = playing ? "Pause" : "Play";
  }

  seek(step) {
    this.position = step;
    this.show(step);
  }

  show(step) {
    this.step = element("scrub").value = step;
    this.stage.pose(step, element("follow").checked);
    for (const end of ["x1", "x2"]) element("cursor").setAttribute(end, step / this.last);
    const seconds = (step * this.replay.dt).toFixed(2);
    element("readout").textContent = `step ${step} of ${this.last}, ${seconds} s, reward ${this.rewards[step].toFixed(2)}`;
  }

  tick(now) {
    const seconds = Math.min(0.25, (now - (this.before ?? now)) / 1000);
    this.before = now;
    if (this.playing) {
      this.position = (this.position + (seconds * element("speed").value) / this.replay.dt) % (this.last + 1);
      if (Math.floor(this.position) !== this.step) this.show(Math.floor(this.position));
    }
    this.stage.draw();
  }
}

try {
  const [libraries, replay] = await Promise.all([loadLibraries(), load("replay").then((data) => data.json())]);
  window.player = new Player(new Stage(libraries), replay);
  element("message").textContent = "";
} catch (error) {
  element("message").textContent = `The viewer could not start: ${error.message ?? error}`;
  throw error;
}
