// Load the graph data that is embedded in the page, and traverse it.

// The pseudo-column for a table's row set, which filters and joins affect. Matches ROW_SET in graph/nodes.py.
const ROW_SET = "*";
// Ordered from strongest to weakest. The indexes match _EdgeKind in render/html.py.
const EDGE_KINDS = ["table", "direct", "indirect", "uncertain"];
const DIRECTIONS = ["upstream", "downstream"];

const { nodes, groups } = loadGraph();
const nodeByKey = new Map(nodes.map((node) => [node.key, node]));

function loadGraph() {
  const data = JSON.parse(getElement("graph-data").textContent);
  // A dataset's title omits the project, unless another project has a dataset of the same name.
  const getShortName = (name) => (name.includes("/") ? name : name.slice(name.lastIndexOf(".") + 1));
  const groupsByShortName = Map.groupBy(data.groups, getShortName);
  const groups = data.groups.map((name, index) => ({
    id: `g${index}`,
    name,
    title: groupsByShortName.get(getShortName(name)).length > 1 ? name : getShortName(name),
    nodes: [],
  }));
  data.nodes.forEach((node, index) => {
    Object.assign(node, { index, id: `n${index}`, group: groups[node.group], readers: [], assertions: [] });
    node.key = node.isJob ? `job:${node.name}` : node.name;
    node.isAssertion = node.kind === "assertion";
    node.hasFailed = node.writers.some((writer) => ["FAIL", "ABORT"].includes(writer.lastRun?.status));
    node.group.nodes.push(node);
  });
  for (const node of data.nodes) {
    const inputIndexes = new Set(node.writers.flatMap((writer) => writer.inputs));
    node.readsItself = inputIndexes.delete(node.index);
    node.inputs = [...inputIndexes].map((index) => data.nodes[index]);
    for (const input of node.inputs) {
      input.readers.push(node);
      const { assertedTable } = node.writers[0];
      if (node.isAssertion && (!assertedTable || assertedTable === input.name)) input.assertions.push(node);
    }
  }
  return {
    nodes: data.nodes,
    groups: groups.sort((a, b) => a.title.localeCompare(b.title, "en", { numeric: true })),
  };
}

const getNeighbors = (node) => [...node.inputs, ...node.readers];

/** Return the `data-kind` attribute that selects the color of `node`. */
const getColorKind = (node) => (node.isJob ? "job" : node.kind);

/**
 * Find the nodes within `maxDepth` edges of `startNode` in each of `directions`, breadth first.
 * Returns a map from each node to its depth and `reachedVia`, the directions in which it was reached.
 */
function findRelatedNodes(startNode, { maxDepth, directions }) {
  const visits = new Map([[startNode, { node: startNode, depth: 0, reachedVia: { inputs: true, readers: true } }]]);
  const queue = directions.map((direction) => [startNode, direction === "upstream" ? "inputs" : "readers", 0]);
  for (const [node, direction, depth] of queue) {
    for (const neighbor of depth < maxDepth ? node[direction] : []) {
      if (!visits.has(neighbor)) {
        visits.set(neighbor, { node: neighbor, depth: depth + 1, isUpstream: direction === "inputs", reachedVia: {} });
      }
      const { reachedVia } = visits.get(neighbor);
      if (!reachedVia[direction]) queue.push([neighbor, direction, depth + 1]);
      reachedVia[direction] = true;
    }
  }
  return visits;
}

// Parsed when a column is first selected, because this data is most of a large page's size.
let columnGraph;

/**
 * Trace `column` of `node` in each of `directions`, or return null if the node has no such column.
 *
 * Returns the column references that were reached and the edges between them. A reference is a column, a table's
 * ROW_SET, or a whole table (null column). Its `kind` is that of the weakest edge on the strongest path to it.
 */
function traceColumn(node, column, { maxDepth, directions, direct: directOnly }) {
  columnGraph ??= JSON.parse(getElement("column-graph-data").textContent);
  const { nodeIndexes, columns } = columnGraph;
  const startIndex = nodeIndexes.findIndex((nodeIndex, index) => nodeIndex === node.index && columns[index] === column);
  if (startIndex < 0) return null;
  const refByIndex = new Map();
  const edges = [];
  const getOrCreateRef = (refIndex, pathKind, depth, isUpstream) => {
    if (!refByIndex.has(refIndex)) {
      refByIndex.set(refIndex, {
        node: nodes[nodeIndexes[refIndex]],
        column: columns[refIndex],
        kind: EDGE_KINDS[pathKind],
        depth,
        isUpstream,
      });
    }
    return refByIndex.get(refIndex);
  };
  for (const direction of directions) {
    const isUpstream = direction === "upstream";
    const visited = new Set();
    // One queue per entry of EDGE_KINDS, so that stronger paths are visited first.
    const queues = [[], [[startIndex, 0]], [], []];
    queues.forEach((queue, pathKind) => {
      for (const [refIndex, depth, origin, edgeKind] of queue) {
        const ref = getOrCreateRef(refIndex, pathKind, depth, isUpstream);
        if (origin) {
          const [from, to] = isUpstream ? [ref, origin] : [origin, ref];
          edges.push({ from, to, kind: EDGE_KINDS[Math.max(edgeKind, pathKind)] });
        }
        if (visited.has(refIndex)) continue;
        visited.add(refIndex);
        for (const packedEdge of depth < maxDepth ? columnGraph[direction][refIndex] : []) {
          const nextIndex = packedEdge >> 2;
          const nextKind = packedEdge & 3;
          if (directOnly && EDGE_KINDS[nextKind] === "indirect") continue;
          // The edge from a column to its own table's row set does not count toward the depth.
          const isOwnRowSet =
            isUpstream && columns[nextIndex] === ROW_SET && nodeIndexes[nextIndex] === nodeIndexes[refIndex];
          queues[Math.max(nextKind, pathKind)].push([nextIndex, isOwnRowSet ? depth : depth + 1, ref, nextKind]);
        }
      }
    });
  }
  return { start: refByIndex.get(startIndex), refs: [...refByIndex.values()], edges };
}
