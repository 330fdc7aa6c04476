// The sections of the details panel that depend on the scene: the selected column's path, and the undrawn tables.

/** Render the SQL expressions with which the writers of `node` compute or rename `column`. */
function renderExpressions({ node, column }) {
  const rootColumn = column?.split(".")[0].toLowerCase();
  return node.writers.map(({ expressions, columnExpressions = {}, file, job }) => {
    if (!Object.hasOwn(columnExpressions, rootColumn)) return null;
    const prefix = node.writers.length > 1 ? `${file ?? job}, ` : "";
    return columnExpressions[rootColumn].map((index) => {
      const [text, line] = expressions[index];
      return createHtml("code", { class: "expression" }, text, " ", createHtml("small", {}, `${prefix}line ${line}`));
    });
  });
}

function formatRef({ node, column }) {
  if (column === ROW_SET) return `rows of ${node.title}`;
  return column ? `${node.title}.${column}` : node.title;
}

/** Render the step `ref`. `neighbors` are the references one edge closer to the selected column. */
function renderStep(ref, neighbors) {
  const { node, kind, isUpstream } = ref;
  const column = ref.column && ref.column !== ROW_SET ? ref.column : undefined;
  const names = [...new Set(neighbors.map(formatRef))];
  const suffix = names.length > 3 ? ` and ${names.length - 3} more` : "";
  const subtitle = `${kind}, ${isUpstream ? "into" : "from"} ${names.slice(0, 3).join(", ")}${suffix}`;
  const entry = renderEntry(node, { column, title: formatRef(ref), subtitle });
  return createHtml("div", { class: "step", tabindex: -1 }, entry, renderExpressions(ref));
}

/** Render every step of `trace`, including those that are not drawn: strongest kind first, then nearest first. */
function renderPath({ start, refs, edges }) {
  const sortedRefs = refs
    .filter((ref) => ref !== start)
    .sort((a, b) => EDGE_KINDS.indexOf(a.kind) - EDGE_KINDS.indexOf(b.kind) || a.depth - b.depth);
  const renderDirection = (title, isUpstream) => {
    const [farEnd, nearEnd] = isUpstream ? ["from", "to"] : ["to", "from"];
    const edgesByRef = Map.groupBy(edges, (edge) => edge[farEnd]);
    const renderRef = (ref) => renderStep(ref, edgesByRef.get(ref).map((edge) => edge[nearEnd]));
    const steps = sortedRefs.filter((ref) => ref.isUpstream === isUpstream);
    return renderSection(`${title} (${steps.length})`, renderPaginated(steps, renderRef, 20));
  };
  const sections = [renderDirection("Upstream", true), renderDirection("Downstream", false)];
  return createHtml("div", { id: "path" }, renderExpressions(start), sections);
}

function updatePathSections({ trace, undrawnNodes = [] }) {
  for (const id of ["path", "undrawn"]) getElement(id)?.remove();
  const panel = getElement("details");
  if (undrawnNodes.length) {
    const section = renderSection(`Not drawn (${undrawnNodes.length})`, renderPaginated(undrawnNodes, renderNeighbor));
    panel.append(createHtml("div", { id: "undrawn" }, section));
  }
  if (!trace) return;
  // The column has no button if it is beyond the first page of columns.
  const columnButton = panel.querySelector('.column[aria-pressed="true"]');
  const path = renderPath(trace);
  (columnButton ?? panel.querySelector(".heading")).after(path);
  for (const element of [path, columnButton]) element?.scrollIntoView({ block: "nearest" });
}
