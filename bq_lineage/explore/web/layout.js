// Measure the boxes and position them with dagre, left to right and grouped by dataset. Sizes are in pixels.

const BOX_HEADER_HEIGHT = 44;
const BOX_ROW_HEIGHT = 20;
const BOX_PADDING = 14;
const MAX_TEXT_WIDTH = 300;
const FRAME_TITLE_HEIGHT = 14;

const measuringContext = document.createElement("canvas").getContext("2d");
const fontFamily = getComputedStyle(document.body).fontFamily;

function measureTextWidth(text, font) {
  measuringContext.font = `${font} ${fontFamily}`;
  return measuringContext.measureText(text).width;
}

/** Truncate `text` to `maxWidth`. The middle is removed, because related tables usually differ in their suffixes. */
function truncateMiddle(text, font, maxWidth = MAX_TEXT_WIDTH) {
  const width = measureTextWidth(text, font);
  if (width <= maxWidth) return text;
  const halfLength = Math.max(1, Math.floor((text.length * maxWidth) / width / 2) - 1);
  return `${text.slice(0, halfLength)}…${text.slice(-halfLength)}`;
}

/** Return the parts of the line under the title of `box`, as [text, className] pairs. */
function buildSubtitleParts(box, hasFrames) {
  const failedCount = (box.members ?? box.node.assertions).filter((node) => node.hasFailed).length;
  if (box.group) {
    const tableCount = formatCount(box.members.length, "table");
    return [[tableCount], failedCount && [`${failedCount} failed`, "failure"]].filter(Boolean);
  }
  const { node } = box;
  const failureText = node.writers.some((writer) => writer.lastRun?.status === "FAIL") ? "failed" : "cancelled";
  return [
    !hasFrames && [truncateMiddle(node.group.title, "11px", 200)],
    [node.kind],
    node.readsItself && !failedCount && ["reads itself"],
    node.hasFailed && [failureText, "failure"],
    failedCount && [`${formatCount(failedCount, "assertion")} failed`, "failure"],
    node.writers.some((writer) => writer.unresolved) && ["unresolved", "warning"],
  ].filter(Boolean);
}

/** Set the labels, width and height of `box`. */
function measureBox(box, hasFrames) {
  box.label = truncateMiddle(box.title, "600 13px");
  box.subtitleParts = buildSubtitleParts(box, hasFrames);
  for (const row of box.rows) row.label = truncateMiddle(row.text, "12px");
  const widths = [
    measureTextWidth(box.hiddenCount ? `${box.label} +${box.hiddenCount}` : box.label, "600 13px"),
    measureTextWidth(box.subtitleParts.map(([text]) => text).join(" · "), "600 11px"),
    box.node ? Math.min(MAX_TEXT_WIDTH, measureTextWidth(box.node.group.title, "600 12px")) - 3 * BOX_PADDING : 0,
    ...box.rows.map((row) => measureTextWidth(row.label, "12px")),
  ];
  box.width = Math.ceil(Math.max(90, ...widths)) + 2 * BOX_PADDING;
  box.height = BOX_HEADER_HEIGHT + box.rows.length * BOX_ROW_HEIGHT + (box.rows.length ? 5 : 0);
}

/** Add invisible edges that arrange each dataset's isolated boxes in a grid. Dagre would put them in one column. */
function arrangeIsolatedBoxes(graph, boxes) {
  const isolatedBoxes = boxes.filter((box) => !graph.nodeEdges(box.id).length);
  for (const groupBoxes of Map.groupBy(isolatedBoxes, (box) => box.node?.group).values()) {
    const columnCount = Math.round(Math.sqrt(groupBoxes.length / 2));
    groupBoxes.forEach((box, index) => index % columnCount && graph.setEdge(groupBoxes[index - 1].id, box.id, {}));
  }
}

/** Run dagre on `scene`. Returns the bounds of each box and frame by id, and the waypoints of each edge. */
function computeLayout({ boxes, edges, framedGroups }) {
  const graph = new dagre.graphlib.Graph({ compound: framedGroups.length > 0 });
  graph.setGraph({ rankdir: "LR", ranksep: 54, nodesep: 14, edgesep: 8 });
  for (const group of framedGroups) graph.setNode(group.id, {});
  for (const { id, width, height, node } of boxes) {
    graph.setNode(id, { width, height });
    if (framedGroups.length) graph.setParent(id, node.group.id);
  }
  for (const edge of edges) graph.setEdge(edge.from.id, edge.to.id, {});
  arrangeIsolatedBoxes(graph, boxes);
  dagre.layout(graph);

  // Dagre reserves no space for a frame's title, so everything below the top of a frame is shifted down.
  const frameTops = [...new Set(framedGroups.map(({ id }) => graph.node(id)).map(({ y, height }) => y - height / 2))];
  const shiftForTitles = (y) => y + FRAME_TITLE_HEIGHT * frameTops.filter((top) => top < y).length;
  const boundsById = new Map();
  for (const { id } of framedGroups) {
    const { x, y, width, height } = graph.node(id);
    const top = shiftForTitles(y - height / 2);
    boundsById.set(id, { x: x - width / 2, y: top, width, height: shiftForTitles(y + height / 2) - top });
  }
  for (const [x, rankBoxes] of Map.groupBy(boxes, (box) => graph.node(box.id).x)) {
    const width = Math.max(...rankBoxes.map((box) => box.width));
    for (const { id, height } of rankBoxes) {
      boundsById.set(id, { x: x - width / 2, y: shiftForTitles(graph.node(id).y) - height / 2, width, height });
    }
  }
  const edgeWaypoints = edges.map(({ from, to }) =>
    graph
      .edge(from.id, to.id)
      .points.slice(1, -1)
      .map(({ x, y }) => ({ x, y: shiftForTitles(y) })),
  );
  return { boundsById, edgeWaypoints };
}

let cachedLayout = { cacheKey: null };

/** Set the positions in `scene`. */
function applyLayout(scene) {
  const { boxes, edges, framedGroups } = scene;
  for (const box of boxes) measureBox(box, framedGroups.length > 0);
  const cacheKey = [framedGroups.length, edges.length, ...boxes.map((box) => [box.id, box.width, box.height])].join();
  if (cacheKey !== cachedLayout.cacheKey) cachedLayout = { cacheKey, ...computeLayout(scene) };
  for (const box of boxes) Object.assign(box, cachedLayout.boundsById.get(box.id));
  edges.forEach((edge, index) => (edge.waypoints = cachedLayout.edgeWaypoints[index]));
  scene.frames = framedGroups.map((group) => ({ group, ...cachedLayout.boundsById.get(group.id) }));
}
