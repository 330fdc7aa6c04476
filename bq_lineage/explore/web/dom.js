// DOM helpers. Text is only ever inserted as text nodes, so names and SQL cannot be interpreted as markup.

const getElement = (id) => document.getElementById(id);

/** Set `attributes` (an `on*` key adds an event listener) and append the truthy `children`, flattened. */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const createHtml = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);

const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function setChildren(element, ...children) {
  element.replaceChildren();
  populateElement(element, {}, children);
}

/** Join the keys of `flags` whose values are truthy into a class attribute. */
const joinClassNames = (flags) =>
  Object.keys(flags)
    .filter((name) => flags[name])
    .join(" ");

const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Split `name` with <wbr> elements, so that it wraps after dots, underscores and slashes. */
const insertWordBreaks = (name) =>
  name.split(/(?<=[._/])(?=[^._/])/).flatMap((part) => [part, createHtml("wbr", {})]);

/** Render the first `pageSize` items with `renderItem`, followed by a button that renders the next page. */
function renderPaginated(items, renderItem, pageSize = 200) {
  const firstPage = items.slice(0, pageSize).map(renderItem);
  if (items.length <= pageSize) return firstPage;
  const showNextPage = () => {
    const nextPage = renderPaginated(items.slice(pageSize), renderItem, pageSize);
    moreButton.replaceWith(...nextPage);
    nextPage[0].focus();
  };
  const moreButton = createHtml(
    "button",
    { class: "entry muted", onclick: showNextPage },
    `Show more (${items.length - pageSize} remaining)`,
  );
  return [...firstPage, moreButton];
}
