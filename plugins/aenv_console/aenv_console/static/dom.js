// Builds elements. A child that is no node becomes text, and nothing is ever parsed as markup.

// What programs print for a terminal: colours and moves, titles and links, and character sets.
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[ -/]*[0-~])/g;

const isShown = (value) => value !== null && value !== undefined && value !== false;
const nodes = (children) => children.flat(Infinity).filter(isShown);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isShown(value)) element.setAttribute(name, value);
  }
  for (const child of nodes(children)) {
    element.append(typeof child === "string" ? child.replace(ESCAPES, "") : child);
  }
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs in `box`, so that scrolling, the focus and a selection stay. Rows that
// come and go are told apart by `data-key`.
export function redraw(box, ...children) {
  const focused = document.activeElement;
  updateChildren(box, h("div", {}, children));
  if (box.contains(focused)) focused.focus({ preventScroll: true }); // its row may have moved
}

const identity = (node) =>
  JSON.stringify([
    node.nodeName,
    ...["data-key", "class", "href"].map((name) => node.getAttribute?.(name)),
  ]);

function updateChildren(parent, model) {
  const unused = Map.groupBy(parent.childNodes, identity);
  const pairs = [...model.childNodes].map((next) => [unused.get(identity(next))?.shift(), next]);
  for (const node of [...unused.values()].flat()) node.remove();
  let place = parent.firstChild;
  for (const [old, next] of pairs) {
    if (old && old === place) place = place.nextSibling;
    else parent.insertBefore(old ?? next, place);
    if (old && !old.isEqualNode(next)) update(old, next);
  }
}

function update(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    // The page's policy forbids setting a style as an attribute.
    if (name === "style") node.style.cssText = value;
    else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  updateChildren(node, model);
}
