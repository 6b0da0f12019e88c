// Builds elements. Strings only ever become text nodes, so nothing from a model or a file is parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** `selector` is a tag with optional classes, such as "p.note". Empty children are left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

export function labelled(node, role, label) {
  node.setAttribute("role", role);
  node.setAttribute("aria-label", label);
  return node;
}
