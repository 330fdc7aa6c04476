// Draw an arrow between two boxes, with the fewest curve segments that avoid the other boxes.

const BOX_CLEARANCE_PIXELS = 4;

/** Return the SVG path command for a cubic Bezier curve that is horizontal at both `from` and `to`. */
function formatCurve(from, to) {
  const middleX = (from.x + to.x) / 2;
  return `C${middleX} ${from.y} ${middleX} ${to.y} ${to.x} ${to.y}`;
}

/** Return the y coordinate of that curve at `x`. The curve is monotonic, so bisection finds its parameter `t`. */
function getCurveY(from, to, x) {
  const fraction = (x - from.x) / (to.x - from.x);
  let t = 0.5;
  for (let step = 0.25; step > 0.002; step /= 2) t += 1.5 * t * (1 - t) + t ** 3 < fraction ? step : -step;
  return from.y + (to.y - from.y) * t * t * (3 - 2 * t);
}

function intersectsBox(from, to, box) {
  if (box.x + box.width <= Math.min(from.x, to.x) || box.x >= Math.max(from.x, to.x)) return false;
  const yValues = [box.x, box.x + box.width].map((x) => getCurveY(from, to, x));
  return (
    Math.max(...yValues) > box.y - BOX_CLEARANCE_PIXELS &&
    Math.min(...yValues) < box.y + box.height + BOX_CLEARANCE_PIXELS
  );
}

/** Drop the `points` that are not needed to avoid `obstacles`. Dagre returns one per rank, which gives a wavy line. */
function simplifyPath(points, obstacles) {
  const simplified = [points[0]];
  let currentIndex = 0;
  const isReachable = (point, index) =>
    index <= currentIndex + 1 || !obstacles.some((box) => intersectsBox(points[currentIndex], point, box));
  while (currentIndex < points.length - 1) {
    currentIndex = points.findLastIndex(isReachable);
    simplified.push(points[currentIndex]);
  }
  return simplified;
}

/** Draw an arrow along `waypoints` that avoids `boxes`. Each endpoint is a box and a y offset within that box. */
function drawArrow([fromBox, fromOffsetY], [toBox, toOffsetY], waypoints, boxes, className) {
  const direction = fromBox.x < toBox.x ? 1 : -1;
  // A right-to-left arrow is drawn lower, so that the two arrows of a cycle do not overlap.
  const shiftY = direction > 0 ? 0 : 8;
  const start = { x: fromBox.x + (direction > 0 ? fromBox.width : 0), y: fromBox.y + fromOffsetY + shiftY };
  const tip = { x: toBox.x + (direction > 0 ? 0 : toBox.width), y: toBox.y + toOffsetY + shiftY };
  const end = { x: tip.x - 6 * direction, y: tip.y };
  const obstacles = boxes.filter((box) => box !== fromBox && box !== toBox);
  const points = simplifyPath([start, ...waypoints, end], obstacles);
  const curves = points.slice(1).map((point, index) => formatCurve(points[index], point));
  const headBaseX = end.x - direction;
  return createSvg(
    "g",
    { class: `edge ${className}` },
    createSvg("path", { d: `M${start.x} ${start.y}${curves.join("")}` }),
    createSvg("polygon", { points: `${tip.x},${tip.y} ${headBaseX},${tip.y - 3.5} ${headBaseX},${tip.y + 3.5}` }),
  );
}
