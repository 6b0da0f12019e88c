// An answer's text as it grows. The server formats it, and where the server cannot, it is shown plain.

import { render } from "./api.js";
import { element } from "./dom.js";

const PAUSE_MS = 400; // formatting takes time from the model, so a stream asks for it only so often
const PATIENCE_MS = 10_000;
const SIGNS = /[\n*_`#[\]|>~\\$]/;
const HOLDERS = "p, li, h1, h2, h3, h4, h5, h6, td, th, pre code";

/** The server's formatting is the only HTML that the page parses. */
export function parsed(html) {
  const { content } = Object.assign(element("template"), { innerHTML: html });
  for (const table of content.querySelectorAll("table")) {
    const frame = element("div.table");
    table.replaceWith(frame);
    frame.append(table);
  }
  // A block takes its direction from its own letters, since a text may have several scripts.
  for (const block of content.children) block.dir = "auto";
  return content;
}

export class FormattedText {
  #formatted = 0; // how many characters the HTML stands for
  #tail = document.createTextNode(""); // what follows those
  #pending;
  #isPaused = false;
  #isFinished = false;
  #hasFailed = false;
  node = Object.assign(element("div.text.plain", this.#tail), { dir: "auto" });
  source = "";

  append(piece) {
    // A template writes its own space before an answer; a second one would miss the prefix cache.
    this.source += this.source ? piece : piece.trimStart();
    this.#showTail();
    this.#catchUp();
  }

  async finish() {
    this.#isFinished = true;
    await this.#pending;
    if (this.source.length > this.#formatted) await this.#format();
  }

  async #catchUp() {
    if (this.#isPaused || this.#isFinished || this.#hasFailed) return;
    if (!SIGNS.test(this.source.slice(this.#formatted))) return;
    this.#isPaused = true;
    await (this.#pending = this.#format());
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    this.#isPaused = false;
    this.#catchUp();
  }

  async #format() {
    const text = this.source;
    try {
      const { html } = await render("markdown", { text }, AbortSignal.timeout(PATIENCE_MS));
      [this.#formatted, this.#hasFailed] = [text.length, false];
      this.#show(parsed(html));
    } catch {
      [this.#formatted, this.#hasFailed] = [0, true];
      this.node.replaceChildren(this.#tail);
    }
    this.node.classList.toggle("plain", !this.#formatted);
    this.#showTail();
  }

  /** Blocks that are unchanged stay, and keep any selection. */
  #show(content) {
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
    const [space] = this.source.slice(0, this.#formatted).match(/\s?$/); // HTML leaves it out
    this.#tail.data = this.#formatted ? rest && (space + rest).split("\n")[0] : rest;
  }
}
