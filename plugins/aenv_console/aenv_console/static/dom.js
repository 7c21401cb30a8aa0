// Builds elements. A child that is no node becomes text, and nothing is ever parsed as markup.

const isShown = (value) => value !== null && value !== undefined && value !== false;
const nodes = (children) => children.flat(Infinity).filter(isShown);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isShown(value)) element.setAttribute(name, value);
  }
  for (const child of nodes(children)) element.append(child);
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Replaces what is in `box`, but not under a selection, and keeps the focus on the same link.
export function redraw(box, ...children) {
  const selection = getSelection();
  if (!selection.isCollapsed && box.contains(selection.anchorNode)) return;
  const next = fill(box.cloneNode(), {}, children);
  if (next.isEqualNode(box)) return;
  const focused = box.contains(document.activeElement) && document.activeElement.href;
  box.replaceChildren(...next.childNodes);
  [...box.querySelectorAll("a")]
    .find((link) => link.href === focused)
    ?.focus({ preventScroll: true });
}
