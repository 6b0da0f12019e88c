// A document model's turn. The server converts each file, and each page is shown beside its Markdown.

import { Conversion } from "./conversion.js";
import { copyButton } from "./copy.js";
import { button, element } from "./dom.js";
import { count } from "./format.js";
import { question } from "./turn.js";

export class Reading {
  #conversions;
  #summary = element("footer.summary");
  actions = element("div.actions");

  constructor(draft) {
    this.draft = draft;
    this.items = draft.attachments.flatMap((attachment) => attachment.items);
    this.#conversions = draft.attachments.map((attachment) => new Conversion(attachment));
    const files = this.#conversions.map(({ node }) => node);
    this.node = element("article.turn.reading", question(draft), ...files, this.#summary, this.actions);
  }

  get #sheets() {
    return this.#conversions.flatMap(({ sheets }) => sheets);
  }

  get hasBegun() {
    return this.#sheets.some(({ isRead }) => isRead);
  }

  get isComplete() {
    return this.#sheets.every(({ isRead }) => isRead);
  }

  get outcome() {
    const read = this.#sheets.filter(({ isRead }) => isRead);
    const doubtful = read.filter(({ problems }) => problems.length).length;
    const failed = this.#sheets.filter(({ hasFailed }) => hasFailed).length;
    return [
      `Read ${read.length} of ${count(this.#sheets.length, "page")}.`,
      doubtful && `${doubtful} ${doubtful === 1 ? "needs" : "need"} a look.`,
      failed && `${failed} failed.`,
    ]
      .filter(Boolean)
      .join(" ");
  }

  historyIn() {
    return [];
  }

  /** Reads the pages that have not been read. A file that is refused does not stop the others. */
  async run(_history, { sampling }, signal) {
    const options = { prompt: this.draft.text || undefined, max_tokens: sampling.max_tokens };
    const refusals = [];
    this.#showProgress();
    try {
      for (const conversion of this.#conversions) {
        await conversion.run(options, signal, () => this.#showProgress()).catch((error) => {
          if (error.status !== 400) throw error;
          refusals.push(error);
        });
      }
      if (refusals.length && !this.hasBegun) throw refusals[0];
    } finally {
      this.#showSummary();
    }
  }

  #showProgress() {
    this.#summary.replaceChildren(element("p", this.outcome));
  }

  #showSummary() {
    const remarks = this.#conversions.flatMap((conversion) => conversion.remarks());
    const tools = [copyButton("Copy all pages", () => this.#whole()), button("Download", () => this.#download())];
    this.#summary.classList.toggle("doubtful", remarks.length > 0);
    this.#showProgress();
    if (remarks.length) this.#summary.append(element("ul", ...remarks));
    if (this.hasBegun) this.#summary.append(element("div.tools", ...tools));
  }

  #whole(options) {
    const heading = ({ name }) => (this.#conversions.length > 1 ? `<!-- ${name.replaceAll(">", "›")} -->\n\n` : "");
    return this.#conversions.map((each) => heading(each.attachment) + each.markdown(options)).join("\n");
  }

  #download() {
    const [first, ...others] = this.draft.attachments;
    const file = new Blob([this.#whole({ withPictures: true })], { type: "text/markdown" });
    const download = `${others.length ? "documents" : first.name.replace(/\.\w+$/, "")}.md`;
    const link = Object.assign(element("a"), { href: URL.createObjectURL(file), download });
    link.click();
    URL.revokeObjectURL(link.href);
  }
}
