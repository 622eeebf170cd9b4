// Builds and updates elements. A string always becomes a text node, so nothing from the server is read as markup.

export const byId = (id) => document.getElementById(id);

const isPresent = (value) => value !== null && value !== undefined && value !== false;

/** Makes an element. Attributes and children that are null, undefined or false are left out. */
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) made.setAttribute(name, value);
  }
  made.append(...children.flat().filter(isPresent));
  return made;
}

export function emptyState(title, text) {
  return element("div", { class: "empty" }, element("h3", {}, title), element("p", {}, text));
}

/** Sets an element's text, but leaves equal text alone, so that a selection survives and a live region stays quiet. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Gives `parent` these children by changing those that it has, which keeps focus, selection and scrolling.
 * Children are paired by `data-key`, or else by position. Listeners are not carried over: put them on `parent`.
 */
export function patch(parent, children) {
  const keyOf = (node, index) => `${node.nodeName} ${node.dataset?.key ?? index}`;
  const old = new Map([...parent.childNodes].map((node, index) => [keyOf(node, index), node]));
  const wanted = children.filter(isPresent).map((child, index) => {
    const key = keyOf(child, index);
    const kept = old.get(key);
    old.delete(key);
    return kept ? imitate(kept, child) : child;
  });
  for (const node of old.values()) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function imitate(node, model) {
  if (node.isEqualNode(model)) return node;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patch(node, [...model.childNodes]);
  return node;
}

/** Calls `action` with each clicked element inside `parent` that matches `selector`. */
export function onClick(parent, selector, action) {
  parent.addEventListener("click", (event) => {
    const target = event.target.closest(selector);
    if (target) action(target);
  });
}
