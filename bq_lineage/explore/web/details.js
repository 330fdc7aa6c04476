// The details panel for the selected node: its last run, SQL, assertions, columns and neighbors.

const STATUS_LABELS = { COMPLETE: "Succeeded", FAIL: "Failed", ABORT: "Cancelled", RUNNING: "Started" };
const EVIDENCE_LABELS = {
  sql: "Lineage from the SQL.",
  job: "Lineage from the BigQuery job record.",
  possible: "Lineage from a branch of the SQL that may not have run.",
  declared: "Lineage from the declared dependencies only.",
};

function renderStatus(lastRun, labels = STATUS_LABELS) {
  const label = lastRun ? labels[lastRun.status] : "No run recorded";
  return createHtml("span", { class: `status ${lastRun?.status ?? ""}` }, label);
}

function renderTime(isoTime) {
  const localTime = new Date(isoTime).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" });
  return createHtml("time", { datetime: isoTime }, localTime);
}

const renderJobLink = ({ consoleUrl, jobId }) =>
  createHtml("a", { href: consoleUrl, title: jobId, target: "_blank", rel: "noreferrer" }, "BigQuery job");

const renderSection = (title, items) =>
  items.length > 0 && createHtml("section", { "aria-label": title }, createHtml("h3", {}, title), items);

/** Render a collapsed block for `sql`, which is highlighted when the block is first expanded. */
function renderSqlBlock(sql) {
  const summary = createHtml("summary", {}, "SQL");
  const block = createHtml("details", {}, summary);
  summary.addEventListener("click", () => block.append(highlightSql(sql)), { once: true });
  return block;
}

function renderWriter(writer) {
  if (writer.isWildcard) {
    return createHtml("p", { class: "writer" }, "This wildcard table reads every table that matches its name.");
  }
  const { lastRun } = writer;
  const source = createHtml("b", {}, insertWordBreaks(writer.file ?? writer.job));
  return createHtml(
    "div",
    { class: "writer" },
    createHtml("p", {}, source, writer.dropsTable && " drops the table"),
    createHtml(
      "p",
      {},
      renderStatus(lastRun),
      lastRun?.time && [" ", renderTime(lastRun.time)],
      lastRun?.consoleUrl && [" ", renderJobLink(lastRun)],
    ),
    lastRun?.errorMessage && createHtml("p", { class: "error" }, lastRun.errorMessage),
    writer.evidence && createHtml("p", { class: "muted" }, EVIDENCE_LABELS[writer.evidence] ?? writer.evidence),
    writer.unresolved && createHtml("p", { class: "unresolved" }, `Unresolved:\n${writer.unresolved.join("\n")}`),
    writer.sql && renderSqlBlock(writer.sql),
  );
}

function renderColumn(node, [name, type, description]) {
  const onclick = () => selectNode(node, readState().column === name ? "" : name);
  return createHtml(
    "button",
    { class: joinClassNames({ column: true, nested: name.includes(".") }), "data-column": name, onclick },
    createHtml("span", {}, insertWordBreaks(name)),
    type && createHtml("code", {}, type),
    description && createHtml("small", {}, description),
  );
}

const renderNeighbor = (node) => renderEntry(node, { subtitle: node.group.title });

function renderAssertion(node) {
  const { lastRun } = node.writers[0];
  const labels = { ...STATUS_LABELS, COMPLETE: lastRun?.hasAssertionResult ? "Passed" : "Ran" };
  return renderEntry(node, { badge: lastRun && renderStatus(lastRun, labels) });
}

function renderDetails(node) {
  const columns = renderPaginated(node.columns, (column) => renderColumn(node, column), 500);
  if (!node.isJob && !node.isSchemaComplete) {
    const message = columns.length ? "The table may have more columns than these." : "No columns are known.";
    columns.push(createHtml("p", { class: "muted" }, message));
  }
  const assertions = new Set(node.assertions);
  const otherReaders = node.readers.filter((reader) => !assertions.has(reader));
  return [
    createHtml(
      "div",
      { class: "heading" },
      createHtml("button", { id: "close", "aria-label": "Close", title: "Close (Esc)", onclick: clearSelection }, "×"),
      createHtml("div", { class: "kind", "data-kind": getColorKind(node) }, node.kind),
      createHtml("h2", {}, insertWordBreaks(node.title)),
    ),
    createHtml("p", { class: "muted" }, insertWordBreaks(node.name)),
    node.description && createHtml("p", { class: "description" }, node.description),
    renderSection(node.isJob ? "Defined in" : "Written by", renderPaginated(node.writers, renderWriter, 20)),
    renderSection("Assertions", renderPaginated(node.assertions, renderAssertion)),
    renderSection("Columns", columns),
    renderSection("Reads", renderPaginated(node.inputs, renderNeighbor)),
    renderSection("Read by", renderPaginated(otherReaders, renderNeighbor)),
  ];
}

let renderedNode;

function updateDetailsPanel(state) {
  const panel = getElement("details");
  panel.hidden = !state.node;
  if (state.node !== renderedNode) {
    renderedNode = state.node;
    const hadFocus = panel.contains(document.activeElement);
    setChildren(panel, state.node ? renderDetails(state.node) : []);
    panel.scrollTop = 0;
    if (hadFocus) getElement("close")?.focus();
  }
  for (const button of panel.querySelectorAll(".column")) {
    button.setAttribute("aria-pressed", button.dataset.column === state.column);
  }
}
