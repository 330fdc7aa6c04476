// Pan and zoom.

const camera = { x: 0, y: 0, scale: 1 };
const canvas = getElement("canvas");
const MIN_READABLE_SCALE = 0.7;
const MARGIN_PIXELS = { x: 20, y: 52 };
const DRAG_THRESHOLD_PIXELS = 4;

function moveCamera(changes) {
  Object.assign(camera, changes);
  getElement("scene").setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
}

/** Multiply the scale by `factor`, keeping the canvas point (`x`, `y`) fixed. */
function zoomCamera(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  const scale = Math.min(2.5, Math.max(0.03, camera.scale * factor));
  const ratio = scale / camera.scale;
  moveCamera({ scale, x: x - (x - camera.x) * ratio, y: y - (y - camera.y) * ratio });
}

/** Fit all `rectangles` into the canvas. With `anchorBox`, stay at a readable scale and show the area around it. */
function fitCamera(rectangles, anchorBox) {
  const extents = [
    ["x", "width", canvas.clientWidth],
    ["y", "height", canvas.clientHeight],
  ].map(([axis, dimension, canvasSize]) => ({
    axis,
    dimension,
    availableSize: Math.max(40, canvasSize - 2 * MARGIN_PIXELS[axis]),
    min: Math.min(...rectangles.map((rectangle) => rectangle[axis])),
    max: Math.max(...rectangles.map((rectangle) => rectangle[axis] + rectangle[dimension])),
  }));
  const fitScale = Math.min(1.1, ...extents.map(({ availableSize, min, max }) => availableSize / (max - min)));
  const scale = anchorBox ? Math.max(fitScale, MIN_READABLE_SCALE) : fitScale;
  const offsets = extents.map(({ axis, dimension, availableSize, min, max }) => {
    const halfSize = availableSize / scale / 2;
    const overflows = anchorBox && max - min > 2 * halfSize;
    const center = overflows
      ? Math.min(max - halfSize, Math.max(min + halfSize, anchorBox[axis] + anchorBox[dimension] / 2))
      : (min + max) / 2;
    return [axis, MARGIN_PIXELS[axis] + (halfSize - center) * scale];
  });
  moveCamera({ scale, ...Object.fromEntries(offsets) });
}

/** Pan by the smallest distance that makes `box` visible. */
function panIntoView(box) {
  const getPanDistance = (axis, dimension, canvasSize) => {
    const margin = MARGIN_PIXELS[axis];
    const start = camera[axis] + box[axis] * camera.scale;
    return Math.max(margin - start, Math.min(0, canvasSize - margin - start - box[dimension] * camera.scale));
  };
  moveCamera({
    x: camera.x + getPanDistance("x", "width", canvas.clientWidth),
    y: camera.y + getPanDistance("y", "height", canvas.clientHeight),
  });
}

canvas.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const { left, top } = canvas.getBoundingClientRect();
    // Browsers report a pinch gesture as a wheel event with ctrlKey set.
    const deltaPixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 5 : 1);
    zoomCamera(Math.exp(-deltaPixels / 500), event.clientX - left, event.clientY - top);
  },
  { passive: false },
);

let dragState = null;

canvas.addEventListener("pointerdown", (event) => {
  dragState = { startX: event.clientX, startY: event.clientY, startCamera: { ...camera }, hasMoved: false };
});

canvas.addEventListener("pointermove", (event) => {
  if (!dragState || event.buttons !== 1) return;
  const deltaX = event.clientX - dragState.startX;
  const deltaY = event.clientY - dragState.startY;
  dragState.hasMoved ||= Math.hypot(deltaX, deltaY) > DRAG_THRESHOLD_PIXELS;
  if (!dragState.hasMoved) return;
  canvas.setPointerCapture(event.pointerId);
  moveCamera({ x: dragState.startCamera.x + deltaX, y: dragState.startCamera.y + deltaY });
});

// Suppress the click event that the browser fires at the end of a drag.
canvas.addEventListener(
  "click",
  (event) => {
    if (dragState?.hasMoved) event.stopImmediatePropagation();
    dragState = null;
  },
  { capture: true },
);
