// An answer's text as it grows. The server formats it, and where the server cannot, it is shown plain.

import { render } from "./api.js";
import { element } from "./dom.js";

// Formatting takes time from the model, so a stream asks for it only so often. The first page of DocTags
// waits for a large library to load.
const MARKUPS = {
  markdown: { pauseMs: 400, patienceMs: 10_000, signs: /[\n*_`#[\]|>~\\&]/ },
  doctags: { pauseMs: 1500, patienceMs: 60_000, signs: /./ },
};
const TAGS = /<[^<>]*>/g;
const HOLDERS = "p, li, h1, h2, h3, h4, h5, h6, td, th, pre code";

export class FormattedText {
  #markup;
  #formatted = 0; // how many characters the HTML stands for
  #tail = document.createTextNode(""); // what follows those
  #pending;
  #isPaused = false;
  #isFinished = false;
  node = Object.assign(element("div.text.plain", this.#tail), { dir: "auto" });
  source = "";
  markdown = "";
  failure = null; // why it is shown plain
  problem = null; // what the conversion of DocTags lost

  /** `markup` is "markdown" or "doctags". */
  constructor(markup) {
    this.#markup = markup;
  }

  append(piece) {
    // A template writes its own space before an answer; a second one would miss the prefix cache.
    this.markdown = this.source += this.source ? piece : piece.trimStart();
    this.#showTail();
    this.#catchUp();
  }

  async finish() {
    this.#isFinished = true;
    await this.#pending;
    if (this.source.length > this.#formatted) await this.#format();
  }

  async #catchUp() {
    const { pauseMs, signs } = MARKUPS[this.#markup];
    if (this.#isPaused || this.#isFinished || this.failure) return;
    if (!signs.test(this.source.slice(this.#formatted))) return;
    this.#isPaused = true;
    await (this.#pending = this.#format());
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
    this.#isPaused = false;
    this.#catchUp();
  }

  async #format() {
    const text = this.source;
    try {
      const signal = AbortSignal.timeout(MARKUPS[this.#markup].patienceMs);
      const { html, markdown = text, problem } = await render(this.#markup, { text }, signal);
      [this.#formatted, this.markdown, this.problem, this.failure] = [text.length, markdown, problem, null];
      this.#showHtml(html);
    } catch (error) {
      [this.#formatted, this.markdown, this.failure] = [0, this.source, error.message];
      this.node.replaceChildren(this.#tail);
    }
    this.node.classList.toggle("plain", !this.#formatted);
    this.#showTail();
  }

  /** The only HTML that the page parses. Blocks that are unchanged stay, and keep any selection. */
  #showHtml(html) {
    const { content } = Object.assign(element("template"), { innerHTML: html });
    for (const table of content.querySelectorAll("table")) {
      const frame = element("div.table");
      table.replaceWith(frame);
      frame.append(table);
    }
    this.#tail.remove();
    const [old, fresh] = [[...this.node.childNodes], [...content.childNodes]];
    let same = 0;
    while (old[same]?.isEqualNode(fresh[same] ?? null)) same += 1;
    for (const node of old.slice(same)) node.remove();
    for (const node of fresh.slice(same)) this.node.append(node);
    ([...this.node.querySelectorAll(HOLDERS)].at(-1) ?? this.node).append(this.#tail);
  }

  /** Within HTML, only the line in progress goes on, since a new one may begin another block. */
  #showTail() {
    const rest = this.source.slice(this.#formatted);
    if (this.failure) this.#tail.data = rest;
    else if (!this.#formatted) this.#tail.data = this.#markup === "doctags" ? rest.replace(TAGS, "") : rest;
    else if (this.#markup === "doctags") this.#tail.data = "";
    else {
      const [space] = this.source.slice(0, this.#formatted).match(/\s?$/); // HTML leaves it out
      this.#tail.data = rest && (space + rest).split("\n")[0];
    }
  }
}
