// An attachment in small: its thumbnail, its name, and its size or what is wrong with it.

import { element } from "./dom.js";
import { sentence } from "./format.js";
import { shrunk } from "./preview.js";

const latest = new WeakMap(); // an attachment is shown in one place at a time

export function chip(attachment, ...controls) {
  const thumbnail = element("span.thumbnail", attachment.name.match(/\.(\w{2,4})$/)?.[1]);
  thumbnail.setAttribute("aria-hidden", "true");
  attachment.preview.still().then((still) => {
    if (still) thumbnail.replaceChildren(shrunk(still, still.width, still.height, 160));
  });
  const name = element("span.name", attachment.name);
  name.title = attachment.name;
  const node = element("li.chip", thumbnail, element("span.about", name, element("small")), ...controls);
  latest.set(attachment, node);
  updateChip(attachment);
  return node;
}

export function updateChip(attachment) {
  const [node, fault] = [latest.get(attachment), attachment.problem ?? attachment.refusal];
  node.classList.toggle("faulty", Boolean(fault));
  node.querySelector(".about small").textContent = fault ?? attachment.facts;
}

export function clearRefusal(attachment) {
  attachment.refusal = null;
  updateChip(attachment);
}

/** Marks a file that the server refused, and makes the error one about it. `name` may be a page's. */
export function blame(attachment, error, name = attachment.name) {
  attachment.refusal = sentence(name.slice(attachment.name.length).replace(/, (.+)/, "$1: ") + error.message);
  updateChip(attachment);
  return Object.assign(error, { message: `${name}: ${error.message}`, about: [attachment] });
}
