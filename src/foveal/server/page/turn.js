// One question and its answer: how they are shown, and how they are sent again as history.

import { Answer } from "./answer.js";
import { chip } from "./chip.js";
import { element } from "./dom.js";

// Some models would take a large photo as 12,000 tokens, and many minutes.
const IMAGE_LIMIT = { image: { default_max_tokens: 4096 } };

export function question({ text, attachments }) {
  return element(
    "div.question",
    element("h2.unseen", "You"),
    attachments.length && element("ul", ...attachments.map((attachment) => chip(attachment))),
    text && element("p", text),
  );
}

export class Turn {
  #answer;
  #omissions = element("p.omission");
  actions = element("div.actions");

  constructor(draft) {
    this.draft = draft;
    this.items = draft.attachments.flatMap((attachment) => attachment.items);
    this.#answer = new Answer(this.items);
    const warning = element("p.omission.own", "Later questions are sent without this message.");
    const parts = [question(draft), this.#omissions, this.#answer.node, warning, this.actions];
    this.node = element("article.turn.chat", ...parts);
  }

  get hasBegun() {
    return this.#answer.hasBegun;
  }

  get isComplete() {
    return this.#answer.isComplete;
  }

  /** What a screen reader is told when it ends. */
  get outcome() {
    return `${this.#answer.text} ${this.#answer.ending}`;
  }

  /** The turns that are sent with it. A question that got no answer is no part of the conversation. */
  historyIn(turns) {
    return turns.filter((turn) => turn !== this && turn instanceof Turn && turn.hasBegun);
  }

  /** Names the files that stand just above it, and that the model does not get with it. */
  noteOmissions(turns) {
    const since = turns.slice(turns.indexOf(this.historyIn(turns).at(-1)) + 1, turns.indexOf(this));
    const names = since.flatMap((turn) => turn.draft.attachments).map(({ name }) => name);
    this.#omissions.textContent = names.length ? `Sent without ${new Intl.ListFormat("en").format(names)}.` : "";
  }

  run(history, { detail, sampling }, signal) {
    const request = async () => {
      const messages = [];
      for (const turn of history) messages.push(await turn.#question(detail, signal), turn.#reply());
      messages.push(await this.#question(detail, signal));
      return { messages, media_io_kwargs: IMAGE_LIMIT, ...sampling };
    };
    return this.#answer.stream(request, [...history, this].flatMap((turn) => turn.items), signal);
  }

  async #question(detail, signal) {
    const content = [];
    for (const item of this.items) content.push(await item.contentPart(detail, signal));
    if (this.draft.text) content.push({ type: "text", text: this.draft.text });
    return { role: "user", content };
  }

  #reply() {
    return { role: "assistant", content: this.#answer.text, reasoning: this.#answer.reasoning || undefined };
  }
}
