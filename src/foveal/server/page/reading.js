// A document model's turn. Each page is a request of its own, and is shown beside its Markdown.

import { Answer } from "./answer.js";
import { copyButton } from "./copy.js";
import { element, labelled } from "./dom.js";
import { count } from "./format.js";
import { shrunk } from "./preview.js";
import { question } from "./turn.js";

// A small model can fall into a loop. A table's empty cells repeat too, but not this often.
const LOOPS = { max_pattern_size: 32, min_count: 128 };
const LONGEST_PREDICTION = 20_000;

export class Reading {
  #prompt;
  #sheets;
  #end = element("div.actions");
  actions = element("div.actions");

  constructor(draft, prompt) {
    this.draft = draft;
    this.items = draft.attachments.flatMap((attachment) => attachment.items);
    this.#prompt = draft.text || prompt;
    this.#sheets = this.items.map((item, index) => sheet(item, index, this.items.length));
    this.node = element("article.turn.reading", question(draft), this.actions, this.#end);
  }

  get hasBegun() {
    return this.#sheets.some(({ answer }) => answer.hasBegun);
  }

  get isComplete() {
    return this.#sheets.every(({ answer }) => answer.isComplete);
  }

  get outcome() {
    const read = this.#sheets.filter(({ answer }) => answer.isComplete);
    return `Read ${read.length} of ${count(this.#sheets.length, "page")}.`;
  }

  historyIn() {
    return [];
  }

  /** Reads the pages that are not complete. */
  async run(_history, settings, signal) {
    const refusals = [];
    try {
      for (const each of this.#sheets.filter(({ answer }) => !answer.isComplete)) {
        await this.#read(each, settings, signal).catch((error) => {
          if (!error.about) throw error;
          each.answer.note(error.message); // one page that is damaged does not stop the others
          refusals.push(error);
        });
      }
      if (!this.hasBegun) throw refusals[0];
    } finally {
      const all = () => this.#sheets.map(({ answer }) => answer.markdown).filter(Boolean).join("\n\n");
      const isWorthIt = this.#sheets.length > 1 && this.hasBegun;
      if (isWorthIt) this.#end.replaceChildren(copyButton("Copy all pages", all));
    }
  }

  #read({ item, answer, picture, node }, { detail, sampling }, signal) {
    if (!node.parentNode) this.actions.before(node);
    const request = async () => {
      const content = [await item.contentPart(detail, signal), { type: "text", text: this.#prompt }];
      const still = await item.preview.still();
      if (still) picture.replaceChildren(shrunk(still, still.width, still.height, Infinity));
      // The text layer makes decoding faster, and changes nothing that the model writes.
      const layer = item.text?.slice(0, LONGEST_PREDICTION);
      const prediction = layer ? { type: "content", content: layer } : undefined;
      return { messages: [{ role: "user", content }], prediction, repetition_detection: LOOPS, ...sampling };
    };
    return answer.stream(request, [item], signal);
  }
}

function sheet(item, index, total) {
  const answer = new Answer("doctags", [item]);
  const picture = labelled(element("div.original"), "img", item.name);
  const place = total > 1 && element("small", `${index + 1} of ${total}`);
  const heading = element("h3", element("span.name", item.name), place);
  return { item, answer, picture, node: element("section.spread", heading, picture, answer.node) };
}
