// An attachment in small: its thumbnail, its name, and its size or what is wrong with it.

import { element } from "./dom.js";
import { shrunk } from "./preview.js";

export function chip(attachment, ...controls) {
  const thumbnail = element("span.thumbnail", attachment.name.match(/\.(\w{2,4})$/)?.[1]);
  thumbnail.setAttribute("aria-hidden", "true");
  attachment.preview.still().then((still) => {
    if (still) thumbnail.replaceChildren(shrunk(still, still.width, still.height, 160));
  });
  const name = element("span.name", attachment.name);
  name.title = attachment.name;
  const node = element("li.chip", thumbnail, element("span.about", name, element("small")), ...controls);
  updateChip(node, attachment);
  return node;
}

export function updateChip(node, { problem, facts }) {
  node.classList.toggle("faulty", Boolean(problem));
  node.querySelector(".about small").textContent = problem ?? facts;
}
