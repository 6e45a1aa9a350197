// Brings the page into line with a description of it, and changes only what differs, so that a
// refresh keeps the focus, a selection and a click that is under way.
// Clients choose many of the names, so all text goes in as text nodes.

const SVG_TAGS = new Set(["svg", "path"]);
const described = new WeakMap();

export const byId = (id) => document.getElementById(id);

/** Describes an element. `key` tells it from its siblings, and `on…` are handlers. */
export const h = (tag, attributes, ...children) => ({ tag, attributes: attributes ?? {}, children });

export const quiet = (...text) => h("span", { class: "quiet" }, ...text);
export const note = (...text) => h("p", { class: "quiet" }, ...text);
export const named = (text) => h("span", { class: "name" }, text);
export const button = (text, onclick, more) => h("button", { type: "button", onclick, ...more }, text);

function selectedRange() {
  const selection = getSelection();
  return selection.isCollapsed ? null : selection.getRangeAt(0);
}

export const isSelected = (node) => selectedRange()?.intersectsNode(node) ?? false;

export function patch(parent, ...children) {
  patchChildren(parent, children, selectedRange());
}

function patchChildren(parent, children, selection) {
  const isInUse = (node) => node.contains(document.activeElement) || selection?.intersectsNode(node);
  const wanted = keyed(children);
  const present = new Map();
  for (const node of [...parent.childNodes]) {
    const key = described.get(node)?.key;
    if (wanted.has(key)) present.set(key, node);
    // A row that someone is using stays until they let go, and shows that it no longer holds.
    else if (node.matches?.("li, tr") && isInUse(node)) node.dataset.gone = "";
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    while (next && !wanted.has(described.get(next).key)) next = next.nextSibling;
    const node = present.get(key) ?? create(child);
    update(node, key, child, selection);
    // Moving a node would take the focus from it, so the others move instead.
    if (node === next || (present.has(key) && isInUse(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Children without a key are told apart by their place, which one that is left out still takes. */
function keyed(children) {
  const all = new Map();
  const add = (child, place) => {
    if (Array.isArray(child)) return child.forEach((each, at) => add(each, `${place}.${at}`));
    if (child == null || child === false || child === "") return;
    const key = child.attributes?.key;
    all.set(key == null ? `${child.tag} at ${place}` : `${child.tag} for ${key}`, child);
  };
  add(children, "");
  return all;
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function update(node, key, child, selection) {
  const before = described.get(node)?.attributes ?? {};
  described.set(node, { key, attributes: child.attributes });
  if (!child.tag) {
    if (node.data !== String(child) && !selection?.intersectsNode(node)) node.data = child;
    return;
  }
  delete node.dataset.gone;
  for (const name of Object.keys({ ...before, ...child.attributes })) {
    const value = child.attributes[name];
    if (value === before[name] || name === "key") continue;
    if (name.startsWith("on")) node[name] = value;
    // The content security policy allows styles only by this way.
    else if (name === "style") node.style.cssText = value;
    else if (value == null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  patchChildren(node, child.children, selection);
}
