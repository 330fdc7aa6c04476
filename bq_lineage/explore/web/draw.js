// Draw a scene as SVG, after applyLayout has positioned it.

function drawFrame({ group, x, y, width, height }) {
  const label = truncateMiddle(group.title, "600 12px", width - 20);
  return createSvg(
    "g",
    { class: "group" },
    createSvg("rect", { x, y, width, height, rx: 10 }),
    createSvg("text", { x: x + 10, y: y + 15 }, label, createSvg("title", {}, group.name)),
  );
}

const getRowTop = (row) => BOX_HEADER_HEIGHT + row.box.rows.indexOf(row) * BOX_ROW_HEIGHT;

function drawRow(row) {
  const onclick = (event) => {
    event.stopPropagation();
    if (row.isExpander) updateState({ expanded: row.box.node.key });
    else selectNode(row.node ?? row.box.node, row.column);
  };
  const isSummary = !row.column && !row.node;
  return createSvg(
    "g",
    { class: joinClassNames({ row: true, [row.kind]: true, start: row.isStart, summary: isSummary }), onclick },
    createSvg("rect", { x: 5, y: getRowTop(row), width: row.box.width - 10, height: BOX_ROW_HEIGHT, rx: 4 }),
    createSvg("text", { x: BOX_PADDING, y: getRowTop(row) + 14 }, row.label),
  );
}

function drawBox(box) {
  const { node, group, width, height } = box;
  const selectBox = () => (node ? selectNode(node) : updateState({ dataset: group.name, table: "", column: "" }));
  const subtitle = box.subtitleParts.map(([text, className], index) => [
    index > 0 && " · ",
    createSvg("tspan", { class: className ?? "" }, text),
  ]);
  box.element = createSvg(
    "g",
    {
      id: box.id,
      class: joinClassNames({ box: true, dimmed: box.isDimmed, selected: box.isSelected, failed: node?.hasFailed }),
      transform: `translate(${box.x} ${box.y})`,
      tabindex: 0,
      role: "button",
      "aria-label": (node ?? group).name,
      "data-kind": node ? getColorKind(node) : "dataset",
      onclick: selectBox,
      onkeydown: (event) => ["Enter", " "].includes(event.key) && selectBox(),
    },
    createSvg("title", {}, (node ?? group).name),
    createSvg("rect", { class: "card", width, height, rx: 7 }),
    createSvg("rect", { class: "stripe", x: 5, y: 9, width: 3, height: BOX_HEADER_HEIGHT - 18, rx: 1.5 }),
    createSvg("text", { class: "title", x: BOX_PADDING, y: 19 }, box.label),
    createSvg("text", { class: "subtitle", x: BOX_PADDING, y: 34 }, subtitle),
    box.hiddenCount &&
      createSvg(
        "text",
        { class: "subtitle hidden-count", x: width - 8, y: 19 },
        `+${box.hiddenCount}`,
        createSvg("title", {}, "Neighbors that are not drawn"),
      ),
    box.rows.map(drawRow),
  );
  return box.element;
}

function drawScene(scene) {
  const boxById = new Map(scene.boxes.map((box) => [box.id, box]));
  const waypointsByKey = new Map(scene.edges.map((edge) => [edge.from.id + edge.to.id, edge.waypoints]));
  const getHeaderEndpoint = ({ id }) => [boxById.get(id), BOX_HEADER_HEIGHT / 2];
  const getRowEndpoint = (row) => [row.box, getRowTop(row) + BOX_ROW_HEIGHT / 2];
  const tableArrows = scene.edges
    .filter((edge) => !edge.isReplaced)
    .map(({ from, to, waypoints, isHighlighted, isDimmed, isPossible }) => {
      const className = joinClassNames({ highlighted: isHighlighted, dimmed: isDimmed, possible: isPossible });
      return drawArrow(getHeaderEndpoint(from), getHeaderEndpoint(to), waypoints, scene.boxes, className);
    });
  // Stronger edges are drawn last, so that they appear on top.
  const columnArrows = scene.columnEdges
    .toSorted((a, b) => EDGE_KINDS.indexOf(b.kind) - EDGE_KINDS.indexOf(a.kind))
    .map(({ from, to, kind }) => {
      const waypoints = waypointsByKey.get(from.box.id + to.box.id) ?? [];
      return drawArrow(getRowEndpoint(from), getRowEndpoint(to), waypoints, scene.boxes, kind);
    });
  const focusedBoxId = document.activeElement.closest(".box")?.id;
  setChildren(getElement("scene"), scene.frames.map(drawFrame), tableArrows, columnArrows, scene.boxes.map(drawBox));
  if (focusedBoxId) getElement(focusedBoxId)?.focus({ preventScroll: true });
}
