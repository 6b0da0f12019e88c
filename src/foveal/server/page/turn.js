// One question and its answer: how they are shown, and how they are sent again as history.

import { chip } from "./chip.js";
import { element, labelled } from "./dom.js";
import { seenFigure } from "./seen.js";
import { speedFigures } from "./speed.js";

const ENDINGS = {
  length: "Cut off at the token limit.",
  repetition: "Ended, since it kept repeating itself.",
  abort: "Ended by the server.",
  stopped: "Stopped.",
  failed: "Interrupted by an error.",
};

export class Turn {
  #attachments;
  #first;
  #last;
  #finishReason;
  #textNode = document.createTextNode("");
  #waiting;
  #speed = labelled(element("ul.speed"), "list", "Speed");
  #answer;

  /** `earlier` are the attachments of the turns before, since a reply reports on those too. */
  constructor(draft, earlier) {
    this.draft = draft;
    this.#attachments = [...earlier, ...draft.attachments];
    const question = element(
      "div.question",
      element("h2.unseen", "You"),
      draft.attachments.length && element("ul", ...draft.attachments.map((attachment) => chip(attachment))),
      draft.text && element("p", draft.text),
    );
    this.#waiting = element("p.waiting", draft.attachments.length ? "Looking…" : "Reading…");
    this.#answer = element("div.answer", element("h2.unseen", "Answer"), this.#waiting);
    this.#answer.setAttribute("aria-busy", "true");
    this.node = element("article.turn", question, this.#answer);
  }

  get text() {
    return this.#textNode.data;
  }

  get hasBegun() {
    return this.#first !== undefined;
  }

  async messages(detail) {
    const { text, attachments } = this.draft;
    const content = await Promise.all(attachments.map((attachment) => attachment.contentPart(detail)));
    if (text) content.push({ type: "text", text });
    const question = { role: "user", content };
    return this.hasBegun ? [question, { role: "assistant", content: this.text }] : [question];
  }

  receive({ chunks, elapsed }) {
    if (!this.hasBegun) this.#begin(chunks[0].media ?? []);
    for (const choice of chunks.flatMap((chunk) => chunk.choices)) {
      const piece = choice.delta.content ?? "";
      // A template writes its own space before an answer; a second one would miss the prefix cache.
      this.#textNode.appendData(this.#textNode.length ? piece : piece.trimStart());
      this.#finishReason = choice.finish_reason;
    }
    const { usage } = chunks.at(-1);
    if (usage.completion_tokens !== this.#last?.usage.completion_tokens) this.#last = { usage, elapsed };
    this.#first ??= this.#last;
    this.#speed.replaceChildren(...speedFigures(this.#first, this.#last));
  }

  /** Returns the words that tell of it. */
  end(reason = this.#finishReason) {
    const ending = ENDINGS[reason] ?? (this.text.trim() ? "" : "The model gave an empty answer.");
    if (ending) this.#speed.before(element("p.ending", ending));
    this.#answer.setAttribute("aria-busy", "false");
    return `${this.text} ${ending}`;
  }

  #begin(reports) {
    const figures = reports.map((report, index) => {
      const attachment = this.#attachments[index];
      const figure = seenFigure(report, attachment);
      figure.classList.toggle("earlier", !this.draft.attachments.includes(attachment));
      return figure;
    });
    if (figures.length) {
      this.#waiting.before(element("section.sight", element("h3", "What the model saw"), ...figures));
    }
    const text = element("p.text", this.#textNode);
    text.dir = "auto";
    this.#waiting.replaceWith(text, this.#speed);
  }
}
