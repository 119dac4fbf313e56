// Creates DOM nodes and reconciles the document with them. Text is inserted only as a text node or an attribute
// value, never as markup. Nodes have no event listeners, because page.js delegates all clicks.

const SVG_TAGS = new Set(["svg", "path", "rect", "title"]);
const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) {
    if (key === "style") Object.assign(node.style, value);
    else if (value != null) node.setAttribute(key, value);
  }
  node.append(...flattenChildren(children));
  return node;
}

// Mutates only the nodes that differ, which preserves the selection, focus, scroll position and a pending click.
export function setChildren(node, ...children) {
  const focusedElement = document.activeElement;
  updateChildren(node, createElement("div", {}, children));
  if (focusedElement !== document.activeElement && node.contains(focusedElement))
    focusedElement.focus({ preventScroll: true });
}

// Reconciliation matches nodes by tag name and by `id` or `data-key`.
const getNodeKey = (node) => `${node.nodeName} ${node.id || node.dataset?.key || ""}`;

function updateChildren(node, template) {
  const unmatchedNodes = new Map();
  for (const child of node.childNodes) {
    if (!unmatchedNodes.has(getNodeKey(child))) unmatchedNodes.set(getNodeKey(child), []);
    unmatchedNodes.get(getNodeKey(child)).push(child);
  }
  const newChildren = [...template.childNodes].map((child) => {
    const existingNode = unmatchedNodes.get(getNodeKey(child))?.shift();
    if (existingNode && !existingNode.isEqualNode(child)) updateNode(existingNode, child);
    return existingNode ?? child;
  });
  for (const child of [...unmatchedNodes.values()].flat()) child.remove();
  let nextNode = node.firstChild;
  for (const child of newChildren) {
    if (child === nextNode) nextNode = nextNode.nextSibling;
    else node.insertBefore(child, nextNode);
  }
}

function updateNode(node, template) {
  if (node.nodeType === Node.TEXT_NODE) return void (node.data = template.data);
  const isUserControlled = (name) => name === "open"; // The user toggles it on a <details> element.
  for (const name of node.getAttributeNames()) {
    if (!template.hasAttribute(name) && !isUserControlled(name)) node.removeAttribute(name);
  }
  for (const { name, value } of template.attributes) {
    if (node.getAttribute(name) === value) continue;
    if (name === "style")
      node.style.cssText = value; // The content security policy forbids the attribute.
    else node.setAttribute(name, value);
  }
  updateChildren(node, template);
}
