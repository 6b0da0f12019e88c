// A page beside what was read from it, and why it needs a look, if it does.

import { render } from "./api.js";
import { copyButton } from "./copy.js";
import { button, element, labelled, whenSeen } from "./dom.js";
import { duration, sentence } from "./format.js";
import { parsed } from "./formatted.js";

const SOURCES = { layer: "From the file's own text", model: "Read by the model", blank: "Blank" };

export class Sheet {
  #result = null;
  #heading = element("h3");
  #original = element("div.original");
  #zoom = button("Enlarge", () => this.#toggleZoom(), "button.quiet");
  #body = element("div.answer");

  /** `item` may have a `picture`, which resolves to a URL. */
  constructor(item) {
    [this.number, this.name] = [item.number, item.name];
    this.node = element("section.spread", element("div.title", this.#heading), this.#original, this.#body);
    this.node.tabIndex = -1;
    whenSeen(this.node, () => this.#showOriginal(item));
  }

  get hasFailed() {
    return this.#result?.source === "failed";
  }

  get isRead() {
    return this.#result !== null && !this.hasFailed;
  }

  get problems() {
    return this.#result?.problems.map(sentence) ?? [];
  }

  get markdown() {
    return this.#result?.text?.trim() ?? `*[Page ${this.number} is missing: it was not read.]*`;
  }

  /** The `data:` URL of a picture that its Markdown links to. The file's own name is enough to tell which. */
  picture(address) {
    const name = address.slice(address.lastIndexOf("/"));
    return Object.entries(this.#result?.pictures ?? {}).find(([path]) => path.endsWith(name))?.[1];
  }

  /** `result` is an event of `/v1/convert`. */
  async show(result) {
    this.#result = result;
    const { problems } = this;
    const verdict = this.hasFailed ? "Failed" : problems.length && "Needs a look";
    const facts = this.isRead && element("small", `${SOURCES[result.source]} · ${duration(1000 * result.seconds)}`);
    const parts = [element("span.name", this.name), verdict && element("span.verdict", verdict), facts];
    this.#heading.replaceChildren(...parts.filter(Boolean));
    this.node.classList.toggle("failed", this.hasFailed);
    const reasons = element("ul.problems", ...problems.map((problem) => element("li", problem)));
    const notes = (result.notes ?? []).map((note) => element("p.ending", sentence(note)));
    this.#body.replaceChildren(reasons, ...notes);
    if (this.hasFailed || result.source === "blank") return;

    const text = Object.assign(element("div.text.plain", result.text), { dir: "auto" });
    this.#body.append(text, element("footer", copyButton("Copy", () => this.markdown)));
    const reply = await render("markdown", { text: result.text, is_document: true }).catch(() => null);
    if (!reply) return;
    text.replaceChildren(parsed(reply.html));
    text.classList.remove("plain");
    for (const place of text.querySelectorAll("[data-picture]")) {
      const src = this.picture(place.dataset.picture);
      if (src) place.replaceWith(Object.assign(new Image(), { src, alt: "Picture" }));
    }
  }

  reveal() {
    this.node.scrollIntoView();
    this.node.focus({ preventScroll: true });
  }

  async #showOriginal(item) {
    const image = Object.assign(new Image(), { alt: this.name });
    try {
      image.src = (await item.picture()) ?? "data:,";
      await image.decode();
    } catch {
      return this.#original.append(element("p.ending", "The page cannot be shown."));
    }
    image.onclick = ({ offsetX, offsetY }) => this.#toggleZoom(offsetX / image.width, offsetY / image.height);
    this.#original.append(image);
    this.#original.tabIndex = 0; // it scrolls when it is enlarged
    labelled(this.#original, "group", "Original");
    this.#heading.after(this.#zoom);
  }

  /** The point to bring to the middle is in shares of the page's width and height. */
  #toggleZoom(x = 0.5, y = 0) {
    const isLarge = this.node.classList.toggle("enlarged");
    const { scrollWidth, scrollHeight, clientWidth, clientHeight } = this.#original;
    this.#zoom.textContent = isLarge ? "Shrink" : "Enlarge";
    this.#original.scrollTo(x * scrollWidth - clientWidth / 2, y * scrollHeight - clientHeight / 2);
  }
}
