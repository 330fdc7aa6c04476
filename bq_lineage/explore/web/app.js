// Entry point: update the page when the state changes, and map controls and keys to state changes.

// The search query and the theme do not affect the scene.
const SCENE_STATE_KEYS = STATE_KEYS.filter((key) => key !== "q" && key !== "theme");

const SELECT_IDS = ["depth", "direction", "theme"];

let currentScene;
let currentSceneKey = null;

/** Fit the boxes that are not dimmed. With `anchorBox`, stay at a readable scale and show the area around it. */
function fitScene(anchorBox) {
  const { boxes, frames } = currentScene;
  const relatedBoxes = boxes.filter((box) => !box.isDimmed);
  fitCamera([...(relatedBoxes.length === boxes.length ? frames : []), ...relatedBoxes], anchorBox);
}

const fitWholeScene = () => fitScene();

const fitReadableScene = () => fitScene(currentScene.boxes.find((box) => box.listsAllColumns) ?? findSelectedBox());

const findSelectedBox = () => currentScene.boxes.find((box) => box.isSelected);

const focusBox = (box) => box?.element.focus({ preventScroll: true });

function updateGraph(state) {
  const sceneKey = JSON.stringify(SCENE_STATE_KEYS.map((key) => state[key]));
  if (sceneKey === currentSceneKey) return;
  const scene = buildScene(state);
  applyLayout(scene);
  drawScene(scene);
  currentScene = scene;
  currentSceneKey = sceneKey;
  fitReadableScene();
  updatePathSections(scene);

  const notice = getElement("notice");
  setChildren(
    notice,
    state.table && !state.node ? `This page has no table ${state.table}.` : scene.notice,
    scene.canExpand && createHtml("button", { onclick: () => updateState({ more: "1" }) }, "Show more"),
  );
  notice.hidden = !notice.textContent;
  getElement("legend").hidden = !scene.trace;
}

function updatePage() {
  const state = readState();
  const hadFocus = document.activeElement !== document.body;
  const previousBoxId = currentScene && findSelectedBox()?.id;
  document.documentElement.dataset.theme = state.theme;
  document.title = state.node ? `${state.node.title} · Lineage` : "Lineage";
  updateSidebar(state);
  updateDetailsPanel(state);
  updateGraph(state);
  if (hadFocus && document.activeElement === document.body) {
    focusBox(findSelectedBox() ?? currentScene.boxes.find((box) => box.id === previousBoxId) ?? currentScene.boxes[0]);
  }
  for (const id of SELECT_IDS) getElement(id).value = state[id];
  if (getElement("search").value !== state.q) getElement("search").value = state.q;
  for (const id of ["assertions", "direct"]) getElement(id).checked = Boolean(state[id]);
  getElement("focus").checked = Boolean(state.focus) || !currentScene.fullGraphFits;
  getElement("focus").disabled = !currentScene.fullGraphFits;
}

/** Focus the nearest box along `axis` in `direction` (1 or -1). On the x axis, connected boxes take precedence. */
function moveFocus({ axis, direction }) {
  const { boxes, edges } = currentScene;
  const currentBox = boxes.find((box) => box.element === document.activeElement) ?? findSelectedBox();
  if (!currentBox) return focusBox(boxes[0]);
  const getCenterOffset = (box, offsetAxis) => {
    const dimension = offsetAxis === "x" ? "width" : "height";
    return box[offsetAxis] - currentBox[offsetAxis] + (box[dimension] - currentBox[dimension]) / 2;
  };
  const crossAxis = axis === "x" ? "y" : "x";
  const getDistance = (box) => Math.abs(getCenterOffset(box, axis)) + 3 * Math.abs(getCenterOffset(box, crossAxis));
  const neighborIds = new Set(
    edges.flatMap(({ from, to }) => (from.id === currentBox.id ? to.id : to.id === currentBox.id ? from.id : [])),
  );
  const candidates = boxes.filter((box) => getCenterOffset(box, axis) * direction > 1);
  const neighbors = candidates.filter((box) => axis === "x" && neighborIds.has(box.id));
  const [nearestBox] = (neighbors.length ? neighbors : candidates).sort((a, b) => getDistance(a) - getDistance(b));
  focusBox(nearestBox ?? currentBox);
}

/** Deselect the column if one is selected, otherwise the table, otherwise the dataset. */
function clearInnermostSelection() {
  const { column, table } = readState();
  updateState(column ? { column: "", expanded: "" } : table ? { table: "" } : { dataset: "" });
}

/** Expand or collapse the panel `name`, which is "sidebar" or "details". */
function setPanelExpanded(name, isExpanded) {
  getElement(`show-${name}`).checked = isExpanded;
}

function focusSearch() {
  setPanelExpanded("sidebar", true);
  getElement("search").focus();
  getElement("search").select();
}

function focusDetails() {
  setPanelExpanded("details", true);
  getElement("close")?.focus();
}

function listFailures() {
  setPanelExpanded("sidebar", true);
  updateState({ q: FAILURES_QUERY });
  getElement("list").querySelector(".entry").focus();
}

const zoomIn = () => zoomCamera(1.25);
const zoomOut = () => zoomCamera(0.8);

const ARROW_KEYS = {
  ArrowLeft: { axis: "x", direction: -1 },
  ArrowRight: { axis: "x", direction: 1 },
  ArrowUp: { axis: "y", direction: -1 },
  ArrowDown: { axis: "y", direction: 1 },
};
const KEY_HANDLERS = {
  "/": focusSearch,
  d: focusDetails,
  f: () => getElement("focus").click(),
  a: () => getElement("assertions").click(),
  "+": zoomIn,
  "=": zoomIn,
  "-": zoomOut,
  0: fitWholeScene,
  Escape: clearInnermostSelection,
};

/** Return the function that handles a keydown event, or undefined to keep the browser's default behavior. */
function getKeyHandler({ key, target }) {
  if (target.closest("nav") && ARROW_KEYS[key]?.axis === "y") {
    const controls = [...document.querySelectorAll("nav :is(input, summary, button)")].filter((control) =>
      control.checkVisibility(),
    );
    return () => controls[controls.indexOf(target) + ARROW_KEYS[key].direction]?.focus();
  }
  if (target.id === "search") {
    const cancelSearch = () => {
      updateState({ q: "" });
      focusBox(findSelectedBox() ?? currentScene.boxes[0]);
    };
    const selectFirstResult = () => {
      if (!target.value.trim()) return;
      getElement("list").querySelector(".entry")?.click();
      focusBox(findSelectedBox());
    };
    return { Escape: cancelSearch, Enter: selectFirstResult }[key];
  }
  if (target.matches("select")) return undefined;
  return key in ARROW_KEYS && !target.closest("aside") ? () => moveFocus(ARROW_KEYS[key]) : KEY_HANDLERS[key];
}

addEventListener("keydown", (event) => {
  const handler = !(event.ctrlKey || event.metaKey || event.altKey) && getKeyHandler(event);
  if (!handler) return;
  event.preventDefault();
  handler();
});

for (const id of ["focus", "assertions", "direct"]) {
  getElement(id).onchange = (event) => updateState({ [id]: event.target.checked ? "1" : "" });
}
for (const id of SELECT_IDS) getElement(id).onchange = (event) => updateState({ [id]: event.target.value });
// Typing replaces the current history entry, so that each keystroke does not add one.
getElement("search").oninput = (event) => updateState({ q: event.target.value }, { replaceHistory: true });
getElement("home").onclick = () => {
  updateState({ table: "", column: "", dataset: "", q: "" });
  fitWholeScene();
};
getElement("zoom-in").onclick = zoomIn;
getElement("zoom-out").onclick = zoomOut;
getElement("fit").onclick = fitWholeScene;
canvas.onclick = (event) => {
  if (!event.composedPath().some((element) => element.classList?.contains("box"))) clearSelection();
};
getElement("scene").addEventListener("keyup", ({ target }) =>
  panIntoView(currentScene.boxes.find((box) => box.element === target)),
);

// The first click of a double click can move the graph or open a panel, so the second would hit another element.
let hashBeforeClick = location.hash;
addEventListener(
  "click",
  (event) => {
    if (!event.isTrusted) return;
    if (event.detail <= 1) {
      hashBeforeClick = location.hash;
    } else if (location.hash !== hashBeforeClick) {
      event.preventDefault();
      event.stopPropagation();
    }
  },
  { capture: true },
);

new ResizeObserver(fitReadableScene).observe(canvas.parentElement);
addEventListener("popstate", updatePage);
addEventListener("statechange", updatePage);

const formatNodeCount = (predicate, noun) => nodes.some(predicate) && formatCount(nodes.filter(predicate).length, noun);
getElement("totals").textContent = [
  formatNodeCount((node) => !node.isJob, "table"),
  formatNodeCount((node) => node.isAssertion, "assertion"),
  formatNodeCount((node) => node.isJob && !node.isAssertion, "other job"),
]
  .filter(Boolean)
  .join(" · ");
const failureCount = formatNodeCount((node) => node.hasFailed, "failure");
if (failureCount) {
  const attributes = { id: "failures", title: "List the failures", onclick: listFailures };
  getElement("totals").append(" · ", createHtml("button", attributes, failureCount));
}
updatePage();
