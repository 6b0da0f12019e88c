// One reply of the model's: what it saw, its reasoning, its text and its speed.

import { streamChat } from "./api.js";
import { blame } from "./chip.js";
import { copyButton } from "./copy.js";
import { element, labelled } from "./dom.js";
import { FormattedText } from "./formatted.js";
import { seenFigure } from "./seen.js";
import { speedFigures } from "./speed.js";
import { waiting } from "./waiting.js";

const MOST_FIGURES = 4;
const ENDINGS = {
  length: "Cut off at the token limit.",
  repetition: "Ended, since it kept repeating itself.",
  abort: "Ended by the server.",
  stopped: "Stopped.",
  failed: "Interrupted by an error.",
};

export class Answer {
  #own;
  #text;
  #thoughts;
  #footer;
  #speed;
  #first;
  #last;
  #finishReason;
  #ending = element("p.ending");
  node = element("div.answer", element("h2.unseen", "Answer"));
  reasoning = "";

  /** `own` are the items of its own question. */
  constructor(own) {
    this.#own = own;
  }

  get text() {
    return this.#text?.source ?? "";
  }

  get hasBegun() {
    return this.#text !== undefined;
  }

  get isComplete() {
    return ["stop", "length", "repetition"].includes(this.#finishReason);
  }

  get ending() {
    return this.#ending.textContent;
  }

  /**
   * `request` resolves to the fields to send, and `items` is all the media in them.
   * What an earlier try wrote stays until this one has a token.
   */
  async stream(request, items, signal) {
    const [wait, endWait] = waiting(this.#own.length ? "Looking…" : "Reading…");
    let isNew = true;
    this.#ending.remove();
    this.node.append(wait);
    this.node.setAttribute("aria-busy", "true");
    try {
      for await (const arrival of streamChat(await request(), signal)) {
        if (isNew) this.#begin(arrival.chunks[0].media ?? [], items);
        isNew = false;
        endWait();
        this.#receive(arrival);
      }
    } catch (error) {
      this.#finishReason = signal.aborted ? "stopped" : "failed";
      throw withFileName(error, items);
    } finally {
      endWait();
      this.#end();
    }
  }

  #begin(reports, items) {
    const figures = reports.map((report, index) => {
      const figure = seenFigure(report, items[index]);
      figure.classList.toggle("earlier", !this.#own.includes(items[index]));
      return figure;
    });
    this.#text = new FormattedText();
    this.#speed = labelled(element("ul.speed"), "list", "Speed");
    this.#footer = element("footer", this.#speed);
    this.#thoughts = element("details.reasoning", element("summary"), element("p"));
    this.#thoughts.hidden = true;
    [this.reasoning, this.#first, this.#last] = ["", undefined, undefined];
    this.node.replaceChildren(this.node.firstChild, this.#thoughts, this.#text.node, this.#footer);
    if (!figures.length) return;
    const title = "What the model saw";
    const sight = element("section.sight", element("h3", title), ...figures);
    const isFolded = figures.length > MOST_FIGURES; // or they would push the answer away
    this.#thoughts.before(isFolded ? element("details", element("summary", title), sight) : sight);
  }

  #receive({ chunks, elapsed }) {
    for (const { delta, finish_reason: reason } of chunks.flatMap((chunk) => chunk.choices)) {
      if (delta.reasoning) this.reasoning += delta.reasoning;
      if (delta.content) this.#text.append(delta.content);
      this.#finishReason = reason;
    }
    this.#showThoughts(this.text ? "Reasoning" : "Thinking…");
    const { usage } = chunks.at(-1);
    if (usage.completion_tokens !== this.#last?.usage.completion_tokens) this.#last = { usage, elapsed };
    this.#first ??= this.#last;
    this.#speed.replaceChildren(...speedFigures(this.#first, this.#last));
  }

  #showThoughts(title) {
    const [summary, body] = this.#thoughts.children;
    const thoughts = this.reasoning.trim();
    this.#thoughts.hidden = !thoughts;
    if (summary.textContent !== title) summary.textContent = title;
    if (body.textContent !== thoughts) body.textContent = thoughts;
  }

  async #end() {
    const ending = ENDINGS[this.#finishReason] ?? (this.text.trim() ? "" : "The model gave an empty answer.");
    this.#ending.textContent = this.#finishReason === "failed" && !this.hasBegun ? "Not answered." : ending;
    if (this.ending) this.node.insertBefore(this.#ending, this.#footer ?? null);
    this.node.setAttribute("aria-busy", "false");
    if (!this.hasBegun) return;
    this.#showThoughts("Reasoning");
    const [text, footer] = [this.#text, this.#footer];
    await text.finish();
    const copy = text.source && copyButton("Copy", () => text.source);
    footer.replaceChildren(...[copy, footer.lastChild].filter(Boolean));
  }
}

/** The server knows a file only by its place in the request, as in "image 2: ...". */
function withFileName(error, items) {
  const [place, modality, number] = error.message.match(/^(image|video) (\d+): /) ?? [];
  const item = items.filter((each) => each.modality === modality)[number - 1];
  if (!item) return error;
  error.message = error.message.slice(place.length);
  return blame(item.attachment, error, item.name);
}
