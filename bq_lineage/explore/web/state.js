// The UI state. It is stored in the URL fragment, so that links, reload and the Back button all work.

const STATE_KEYS = [
  ...["table", "column", "dataset", "expanded", "more", "q"],
  ...["focus", "depth", "direction", "direct", "assertions", "theme"],
];

function readState() {
  const params = new URLSearchParams(location.hash.slice(1));
  const state = Object.fromEntries(STATE_KEYS.map((key) => [key, params.get(key) ?? ""]));
  return {
    ...state,
    node: nodeByKey.get(state.table),
    group: groups.find((group) => group.name === state.dataset),
    directions: DIRECTIONS.includes(state.direction) ? [state.direction] : DIRECTIONS,
    maxDepth: Number(state.depth) >= 1 ? Number(state.depth) : Infinity,
  };
}

/** Apply `changes` to the state. `replaceHistory` overwrites the current history entry instead of adding one. */
function updateState(changes, { replaceHistory = false } = {}) {
  const state = { ...readState(), ...changes };
  const hash = `#${new URLSearchParams(STATE_KEYS.filter((key) => state[key]).map((key) => [key, state[key]]))}`;
  if (hash === (location.hash || "#")) return;
  history[replaceHistory ? "replaceState" : "pushState"](null, "", hash);
  dispatchEvent(new Event("statechange"));
}

const selectNode = (node, column = "", otherChanges = {}) =>
  updateState({ table: node?.key ?? "", column, more: "", expanded: "", ...otherChanges });

const clearSelection = () => selectNode(null);
