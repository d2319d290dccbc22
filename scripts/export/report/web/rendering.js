// On-demand rendering. All views share one WebGL renderer and copy its output to their own 2D canvas, on which labels
// can be drawn and which keeps its content for printing.

const PIXEL_RATIO = Math.max(window.devicePixelRatio, 1.5); // the minimum is for print resolution

/** Returns null if the browser does not support WebGL 2. */
function createRenderer() {
  const canvas = createElement("canvas");
  const context = canvas.getContext("webgl2", { antialias: true, alpha: true });
  return context && new THREE.WebGLRenderer({ canvas, context, alpha: true });
}

/** Resizes and clears `canvas`. Returns its 2D context, scaled to CSS pixels and with `width` and `height` added. */
function resetCanvas(canvas, width, height) {
  Object.assign(canvas, { width: Math.round(width * PIXEL_RATIO), height: Math.round(height * PIXEL_RATIO) });
  const context = canvas.getContext("2d");
  context.scale(PIXEL_RATIO, PIXEL_RATIO);
  return Object.assign(context, { width, height, lineJoin: "round", textAlign: "center", textBaseline: "middle" });
}

/** Renders `scene` and copies the result to the 2D `context`. */
function drawScene(context, renderer, scene, camera) {
  const { width, height } = context.canvas;
  const buffer = renderer.domElement;
  // Reallocating the drawing buffer is slow, so it only grows, and each view renders into its lower left corner.
  if (width > buffer.width || height > buffer.height) {
    renderer.setSize(Math.max(width, buffer.width), Math.max(height, buffer.height), false);
  }
  renderer.setViewport(0, 0, width, height);
  renderer.render(scene, camera);
  context.drawImage(buffer, 0, buffer.height - height, width, height, 0, 0, context.width, context.height);
}

/** Returns a function that schedules one `draw(context)` for the next frame. Resizing `canvas` also schedules it. */
function createRedrawScheduler(canvas, draw) {
  let isScheduled = false;
  const requestRedraw = () => {
    if (isScheduled) return;
    isScheduled = true;
    requestAnimationFrame(() => {
      isScheduled = false;
      if (canvas.clientWidth && canvas.clientHeight) draw(resetCanvas(canvas, canvas.clientWidth, canvas.clientHeight));
    });
  };
  new ResizeObserver(requestRedraw).observe(canvas);
  return requestRedraw;
}

/** Returns a 3D point's canvas position in CSS pixels. `z` is in (-1, 1) between the camera's clipping planes. */
function projectToCanvas(point, camera, { width, height }) {
  const { x, y, z } = point.clone().project(camera);
  return { x: ((1 + x) * width) / 2, y: ((1 - y) * height) / 2, z };
}
