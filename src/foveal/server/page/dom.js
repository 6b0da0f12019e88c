// Builds elements. Strings only ever become text nodes here, and are never parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** `selector` is a tag with optional classes, such as "p.note". Empty children are left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

export function button(text, onclick, selector = "button") {
  return Object.assign(element(selector, text), { type: "button", onclick });
}

/** Calls back once, when the node first scrolls into view. */
export function whenSeen(node, callback) {
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    callback();
  });
  observer.observe(node);
}

export function labelled(node, role, label) {
  node.setAttribute("role", role);
  node.setAttribute("aria-label", label);
  return node;
}
