// The sidebar: the list of datasets and their tables, and the search results.

const FAILURES_QUERY = "is:failed";

/**
 * Render a button that selects `node`, or its `column`, and applies `stateChanges`.
 * `subtitle` goes under `title` and `badge` next to it.
 */
function renderEntry(node, { column, title = column ?? node.title, subtitle, badge, stateChanges } = {}) {
  return createHtml(
    "button",
    {
      class: "entry",
      title: node.name,
      "data-kind": getColorKind(node),
      "data-node": column ? "" : node.id,
      onclick: () => selectNode(node, column, stateChanges),
    },
    createHtml(
      "span",
      {},
      insertWordBreaks(title),
      subtitle && createHtml("small", {}, insertWordBreaks(subtitle)),
    ),
    badge ?? (node.hasFailed && !column && createHtml("span", { class: "status FAIL" }, "failed")),
  );
}

/** Render the collapsible section of `group`. Its entries are rendered when it is first expanded. */
function renderGroupSection(group, isExpanded) {
  const summary = createHtml(
    "summary",
    { title: group.name },
    createHtml("span", { class: "muted" }, `${group.nodes.length}`),
    insertWordBreaks(group.title),
  );
  const section = createHtml("details", { id: `list-${group.id}` }, summary);
  const appendEntries = () => section.append(...renderPaginated(group.nodes, (node) => renderEntry(node), 500));
  summary.addEventListener("click", appendEntries, { once: true });
  if (isExpanded) summary.click();
  return section;
}

/**
 * Find the tables and columns whose full name contains every term of `query`. A column's own name must contain the
 * last dotted part of at least one term. Exact matches rank first, and tables rank before columns.
 * A table also matches by the name or file of an action that writes it.
 */
function searchGraph(query) {
  if (query === FAILURES_QUERY) return nodes.filter((node) => node.hasFailed).map((node) => ({ node }));
  const terms = query.toLowerCase().replaceAll("`", "").split(/\s+/).filter(Boolean);
  const lastParts = terms.map((term) => term.slice(term.lastIndexOf(".") + 1)).filter(Boolean);
  const containsAllTerms = (name) => terms.every((term) => name.includes(term));
  const containsLastPart = (name) => lastParts.some((part) => name.includes(part));
  const results = [];
  const addResult = (node, column, name, action) => {
    const matchRank = lastParts.includes(name) ? 0 : containsLastPart(name) ? 1 : 2;
    results.push({ node, column, action, rank: 4 * matchRank + 2 * Boolean(column) + (action ? 3 : node.isJob) });
  };
  for (const node of nodes) {
    const tableName = node.name.toLowerCase();
    if (containsAllTerms(tableName)) {
      addResult(node, undefined, node.title.toLowerCase());
    } else {
      const actionNames = node.writers.flatMap((writer) => [writer.job, writer.file]);
      const action = actionNames.find((name) => name && containsAllTerms(name.toLowerCase()));
      if (action) addResult(node, undefined, action.toLowerCase(), action);
    }
    for (const [column] of node.columns) {
      const name = column.toLowerCase();
      if (containsLastPart(name) && containsAllTerms(`${tableName}.${name}`)) addResult(node, column, name);
    }
  }
  return results.sort((a, b) => a.rank - b.rank);
}

/** Render a search result. Selecting a column enables Focus, so that unrelated tables do not spread out its path. */
function renderSearchResult({ node, column, action }) {
  const subtitle = action ? `written by ${action}` : node.group.title + (column ? `.${node.title}` : "");
  return renderEntry(node, { column, subtitle, stateChanges: column ? { focus: "1" } : {} });
}

const isInitiallyExpanded = (group) =>
  (nodes.length <= 200 || groups.length <= 5) && !group.nodes.every((node) => node.isAssertion);

let renderedQuery = null;

function updateSidebar(state) {
  const list = getElement("list");
  const query = state.q.trim();
  if (query !== renderedQuery) {
    renderedQuery = query;
    const items = query
      ? renderPaginated(searchGraph(query), renderSearchResult, 60)
      : renderPaginated(groups, (group) => renderGroupSection(group, isInitiallyExpanded(group)));
    setChildren(list, items.length ? items : createHtml("p", { class: "muted" }, "No table, column or action matches."));
    list.scrollTop = 0;
  }
  const section = getElement(`list-${(state.node?.group ?? state.group)?.id}`);
  if (section && !section.open) section.firstChild.click();
  for (const button of list.querySelectorAll("[data-node]")) {
    button.setAttribute("aria-current", button.dataset.node === state.node?.id);
  }
  (list.querySelector('[aria-current="true"]') ?? section?.firstChild)?.scrollIntoView({ block: "nearest" });
}
