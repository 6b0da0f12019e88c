// An attachment in small: its thumbnail, name and size.

import { element } from "./dom.js";
import { shrunk } from "./preview.js";

export function chip(attachment, ...controls) {
  const isClip = attachment.modality === "video";
  const thumbnail = element("span.thumbnail", attachment.name.match(/\.(\w{2,4})$/)?.[1]);
  thumbnail.setAttribute("aria-hidden", "true");
  attachment.preview.still().then((still) => {
    if (still) thumbnail.replaceChildren(shrunk(still, still.width, still.height, 160));
  });
  const name = element("span.name", attachment.name);
  name.title = attachment.name;
  const facts = element("small", `${isClip ? "Clip" : "Image"} · ${attachment.size}`);
  return element("li.chip", thumbnail, element("span.about", name, facts), ...controls);
}
