// Choose what to draw: the full graph if it is small enough to read, otherwise a subgraph or only the datasets.
//
// A scene has `boxes` (one per table or dataset), `edges` between boxes, `columnEdges` between the boxes' rows, and
// `framedGroups`, the datasets that are drawn as a frame around their boxes.

// Above these limits the drawing is too dense to read, and its layout takes more than a second.
const FULL_GRAPH_LIMITS = { nodeCount: 120, edgeCount: 240 };
const SUBGRAPH_LIMITS = { nodeCount: 50, edgeCount: 100 };
const MAX_FRAME_COUNT = { subgraph: 8, fullGraph: 30 };
const MAX_NODES_PER_DEPTH = 10;
const MAX_COLUMN_ROWS = 9;

/** Return the longest prefix of `candidates` that stays within `limits`, as a set. */
function takeWithinLimits(candidates, limits) {
  const taken = new Set();
  let edgeCount = 0;
  for (const node of candidates) {
    for (const neighbor of getNeighbors(node)) if (taken.has(neighbor)) edgeCount += 1;
    if (taken.size === limits.nodeCount || edgeCount > limits.edgeCount) break;
    taken.add(node);
  }
  return taken;
}

const fitsFullGraphLimits = (nodeList) => takeWithinLimits(nodeList, FULL_GRAPH_LIMITS).size === nodeList.length;

function buildScene(state) {
  const isEligible = (node) => !node.isAssertion || state.assertions || node === state.node;
  const eligibleNodes = nodes.filter(isEligible);
  const fullGraphFits = fitsFullGraphLimits(eligibleNodes);
  let scene;
  if (state.node) {
    scene = buildSelectionScene(state, isEligible, fullGraphFits && !state.focus ? eligibleNodes : null);
  } else if (state.group) {
    scene = buildGroupScene(state.group, isEligible);
  } else if (fullGraphFits) {
    scene = buildTableScene(new Set(eligibleNodes.length ? eligibleNodes : takeWithinLimits(nodes, FULL_GRAPH_LIMITS)));
  } else {
    scene = buildOverviewScene(eligibleNodes);
  }
  return { fullGraphFits, ...scene };
}

/** Build a scene of `visibleNodes`. Each box counts its neighbors that pass `isEligible` but are not visible. */
function buildTableScene(visibleNodes, isEligible = () => false) {
  const sortedNodes = [...visibleNodes].sort((a, b) => a.index - b.index);
  const boxes = sortedNodes.map((node) => ({
    id: node.id,
    node,
    title: node.title,
    rows: [],
    hiddenCount: getNeighbors(node).filter((neighbor) => isEligible(neighbor) && !visibleNodes.has(neighbor)).length,
  }));
  const edges = sortedNodes.flatMap((to) =>
    to.inputs
      .filter((from) => visibleNodes.has(from))
      .map((from) => ({
        from,
        to,
        isPossible: to.writers.every((writer) => writer.evidence === "possible" || !writer.inputs.includes(from.index)),
      })),
  );
  // Frames would scatter a few tables from each of many datasets. Without frames, each box shows its dataset's name.
  const visibleGroups = new Set(sortedNodes.map((node) => node.group));
  const maxFrameCount = boxes.some((box) => box.hiddenCount) ? MAX_FRAME_COUNT.subgraph : MAX_FRAME_COUNT.fullGraph;
  return { boxes, edges, columnEdges: [], framedGroups: visibleGroups.size > maxFrameCount ? [] : [...visibleGroups] };
}

const getDegree = (node) => node.inputs.length + node.readers.length;

const sortByDegreeDescending = (nodeList) => nodeList.toSorted((a, b) => getDegree(b) - getDegree(a));

/** Build the scene for one dataset: its tables, and their neighbors too if they all fit. */
function buildGroupScene(group, isEligible) {
  const members = group.nodes.some(isEligible) ? group.nodes.filter(isEligible) : group.nodes;
  const neighborhood = new Set([...members, ...members.flatMap(getNeighbors).filter(isEligible)]);
  const neighborhoodFits = fitsFullGraphLimits([...neighborhood]);
  const limits = fitsFullGraphLimits(members) ? FULL_GRAPH_LIMITS : SUBGRAPH_LIMITS;
  const visibleNodes = neighborhoodFits ? neighborhood : takeWithinLimits(sortByDegreeDescending(members), limits);
  const prefix = visibleNodes.size < members.length ? `the most connected ${visibleNodes.size} of ` : "";
  const suffix = neighborhoodFits ? ", with their neighbors." : ". Select a table to see its neighbors.";
  const notice = `${group.title}: ${prefix}${formatCount(members.length, "table")}${suffix}`;
  return { ...buildTableScene(visibleNodes, isEligible), notice };
}

/**
 * Yield the nodes of `visits`, at most MAX_NODES_PER_DEPTH for each depth and direction.
 * Without this limit, a table with a hundred readers would exclude everything further downstream.
 */
function* limitBreadth(visits) {
  const taken = new Set();
  const isConnected = (node) => !taken.size || getNeighbors(node).some((neighbor) => taken.has(neighbor));
  for (const level of Map.groupBy(visits, ({ depth, isUpstream }) => `${depth} ${isUpstream}`).values()) {
    const newNodes = new Set(level.map(({ node }) => node).filter((node) => !taken.has(node)));
    for (const node of [...newNodes].filter(isConnected).slice(0, MAX_NODES_PER_DEPTH)) {
      taken.add(node);
      yield node;
    }
  }
}

/** Follow the edges of the selected column, or else of the selected table. `visits` is sorted by depth. */
function traceSelection(state) {
  const trace = state.column ? traceColumn(state.node, state.column, state) : null;
  const visitByNode = trace ? null : findRelatedNodes(state.node, state);
  const visits = (trace?.refs ?? [...visitByNode.values()]).toSorted((a, b) => a.depth - b.depth);
  return { trace, visitByNode, visits };
}

/** Return the sentences that count the related nodes that the Assertions and Depth controls hide. */
function describeFilteredNodes(state, visits, isEligible) {
  const collectNodes = (visitList) => [...new Set(visitList.map(({ node }) => node))];
  const reachedNodes = collectNodes(visits);
  const assertionCount = reachedNodes.filter((node) => !isEligible(node)).length;
  const unlimitedVisits = state.maxDepth < Infinity ? traceSelection({ ...state, maxDepth: Infinity }).visits : visits;
  const deeperCount = collectNodes(unlimitedVisits).filter(isEligible).length - reachedNodes.filter(isEligible).length;
  return [
    assertionCount && `${formatCount(assertionCount, "assertion")} hidden.`,
    deeperCount && `${formatCount(deeperCount, "table")} beyond depth ${state.maxDepth}.`,
  ].filter(Boolean);
}

/** Build the scene for the selected table or column. With `allNodes`, unrelated nodes are dimmed, not hidden. */
function buildSelectionScene(state, isEligible, allNodes) {
  const { trace, visitByNode, visits: allVisits } = traceSelection(state);
  const visits = allVisits.filter(({ node }) => isEligible(node));
  const relatedNodes = new Set(visits.map(({ node }) => node));
  const isExpanded = state.more || relatedNodes.size <= 2 * MAX_NODES_PER_DEPTH;
  let visibleNodes;
  if (allNodes) visibleNodes = new Set(allNodes);
  else if (isExpanded) visibleNodes = takeWithinLimits(relatedNodes, FULL_GRAPH_LIMITS);
  else visibleNodes = takeWithinLimits(limitBreadth(visits), SUBGRAPH_LIMITS);

  const scene = buildTableScene(visibleNodes, isEligible);
  for (const box of scene.boxes) {
    box.isDimmed = !relatedNodes.has(box.node);
    box.isSelected = box.node === state.node;
    box.listsAllColumns = box.node.key === state.expanded;
  }
  for (const edge of scene.edges) {
    const [from, to] = [edge.from, edge.to].map((node) => visitByNode?.get(node)?.reachedVia);
    edge.isHighlighted = (from?.inputs && to?.inputs) || (from?.readers && to?.readers);
    edge.isDimmed = !edge.isHighlighted;
  }
  if (trace) addColumnEdges(scene, trace, addColumnRows(scene, trace));
  if (visibleNodes.size < relatedNodes.size) {
    const total = formatCount(relatedNodes.size, "table");
    scene.notice = `Showing ${visibleNodes.size} of ${total}, nearest first. Select a table to continue from it.`;
    scene.canExpand = !isExpanded;
  }
  if (state.column && !trace) scene.notice = `${state.node.title} has no column ${state.column}.`;
  scene.notice = [scene.notice, ...describeFilteredNodes(state, allVisits, isEligible)].filter(Boolean).join(" ");
  return { ...scene, trace, undrawnNodes: [...relatedNodes].filter((node) => !visibleNodes.has(node)) };
}

/** Add rows for the column references of `trace` to the boxes of `scene`. Returns a map from reference to row. */
function addColumnRows(scene, trace) {
  const getRank = (ref) => (ref === trace.start ? -1 : EDGE_KINDS.indexOf(ref.kind));
  const isColumn = (ref) => ref.column && ref.column !== ROW_SET;
  const refsByNode = Map.groupBy(trace.refs, (ref) => ref.node);
  const rowByRef = new Map();
  for (const box of scene.boxes) {
    const addRow = (refs, properties) => {
      if (!refs.length) return;
      const row = { kind: refs[0].kind, box, ...properties };
      box.rows.push(row);
      for (const ref of refs) rowByRef.set(ref, row);
    };
    const sortedRefs = (refsByNode.get(box.node) ?? []).toSorted((a, b) => getRank(a) - getRank(b));

    const columnRefs = sortedRefs.filter(isColumn);
    const isTruncated = columnRefs.length > MAX_COLUMN_ROWS && !box.listsAllColumns;
    const listedCount = isTruncated ? MAX_COLUMN_ROWS - 1 : columnRefs.length;
    for (const ref of columnRefs.slice(0, listedCount)) {
      addRow([ref], { text: ref.column, column: ref.column, isStart: ref === trace.start });
    }
    addRow(columnRefs.slice(listedCount), { text: `${columnRefs.length - listedCount} more columns`, isExpander: true });

    const tableRefs = sortedRefs.filter((ref) => !isColumn(ref));
    const certainText = box.node.isJob ? "reads the column" : "all rows";
    addRow(tableRefs, { text: tableRefs[0]?.kind === "uncertain" ? "any column (uncertain)" : certainText });
  }
  return rowByRef;
}

/** Add the edges of `trace` between rows of different boxes, and mark the table edges that they replace. */
function addColumnEdges(scene, trace, rowByRef) {
  const edgeByKey = new Map();
  for (const edge of trace.edges) {
    const from = rowByRef.get(edge.from);
    const to = rowByRef.get(edge.to);
    if (!from || !to || from.box === to.box) continue;
    const key = [from, to].map((row) => `${row.box.id}.${row.box.rows.indexOf(row)}`).join();
    if (!edgeByKey.has(key)) edgeByKey.set(key, { from, to, kind: edge.kind });
  }
  scene.columnEdges = [...edgeByKey.values()];
  const connectedBoxIds = new Set(scene.columnEdges.map(({ from, to }) => from.box.id + to.box.id));
  for (const edge of scene.edges) edge.isReplaced = connectedBoxIds.has(edge.from.id + edge.to.id);
}

/** Return the edges between `visibleGroups`, most important first. An edge's weight is its count of table edges. */
function rankGroupEdges(eligibleNodes, visibleGroups) {
  const edgeByKey = new Map();
  for (const node of eligibleNodes) {
    for (const [from, to] of node.inputs.map((input) => [input.group, node.group])) {
      if (from === to || !visibleGroups.has(from) || !visibleGroups.has(to)) continue;
      const key = from.id + to.id;
      if (!edgeByKey.has(key)) edgeByKey.set(key, { from, to, weight: 0 });
      edgeByKey.get(key).weight += 1;
    }
  }
  // Each dataset's heaviest input ranks before any dataset's second input, so that no dataset appears disconnected.
  const edges = [...edgeByKey.values()].sort((a, b) => b.weight - a.weight);
  for (const incomingEdges of Map.groupBy(edges, (edge) => edge.to).values()) {
    incomingEdges.forEach((edge, rank) => (edge.rank = rank));
  }
  return edges.sort((a, b) => a.rank - b.rank);
}

/** Build a scene with one box per dataset, for a graph that is too large to draw table by table. */
function buildOverviewScene(eligibleNodes) {
  const membersByGroup = Map.groupBy(eligibleNodes, (node) => node.group);
  const groupsBySize = [...membersByGroup.keys()].sort(
    (a, b) => membersByGroup.get(b).length - membersByGroup.get(a).length,
  );
  const visibleGroups = new Set(groupsBySize.slice(0, FULL_GRAPH_LIMITS.nodeCount));
  const groupCount = visibleGroups.size;
  const allEdges = rankGroupEdges(eligibleNodes, visibleGroups);
  const edges = allEdges.slice(0, Math.max(40, Math.ceil(1.5 * groupCount)));
  const rowCount = groupCount > 16 ? 0 : Math.min(12, 48 / groupCount);
  const boxes = [...visibleGroups].map((group) => {
    const box = { id: group.id, group, title: group.title, members: membersByGroup.get(group) };
    const listedNodes = sortByDegreeDescending(box.members).slice(0, rowCount);
    box.rows = listedNodes.map((node) => ({ box, node, text: node.title, kind: "table" }));
    return box;
  });
  const groupText =
    groupCount < membersByGroup.size ? `the largest ${groupCount} of ${membersByGroup.size} datasets` : "its datasets";
  const edgeText =
    edges.length < allEdges.length ? ` and the top ${edges.length} of their ${allEdges.length} edges` : "";
  return {
    boxes,
    edges,
    columnEdges: [],
    framedGroups: [],
    notice: `The graph is too large to draw. Showing ${groupText}${edgeText}. Select a dataset or table, or search.`,
  };
}
