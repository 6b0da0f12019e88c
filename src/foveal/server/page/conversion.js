// One file on its way through `/v1/convert`.

import { convert } from "./api.js";
import { blame } from "./chip.js";
import { button, element } from "./dom.js";
import { limits } from "./files.js";
import { ranges } from "./ranges.js";
import { Sheet } from "./sheet.js";
import { waiting } from "./waiting.js";

export class Conversion {
  #whole = null; // the server's, if one try read all the pages
  node = element("div.conversion");

  constructor(attachment) {
    this.attachment = attachment;
    this.sheets = attachment.items.map((item) => new Sheet(item));
  }

  /** Asks for the pages that have not been read, and calls `onpage` after each. */
  async run(options, signal, onpage) {
    const wanted = this.sheets.filter(({ isRead }) => !isRead);
    const isAll = wanted.length === this.sheets.length;
    const [wait, endWait] = waiting("Reading…");
    const texts = [];
    this.node.append(wait);
    try {
      while (wanted.length) texts.push(await this.#read(wanted.splice(0, limits.pagesAtOnce), options, signal, onpage));
      if (isAll) this.#whole = texts.join("\n");
    } finally {
      endWait();
    }
  }

  /** A page that was not read leaves a mark. */
  markdown({ withPictures } = {}) {
    const text = this.#whole ?? this.sheets.map((sheet) => `${sheet.markdown}\n`).join("\n");
    const urlOf = (address) => this.sheets.map((sheet) => sheet.picture(address)).find(Boolean);
    return withPictures ? text.replace(/(?<=^!\[\w*\]\()\S+(?=\)$)/gm, (each) => urlOf(each) ?? each) : text;
  }

  /** A list's items, for the pages that need a look and for those that were not reached. */
  remarks() {
    const remarks = this.sheets
      .filter(({ problems }) => problems.length)
      .map((sheet) => element("li", button(sheet.name, () => sheet.reveal(), "button.link"), sheet.problems.join(" ")));
    const unread = this.sheets.filter(({ isRead, hasFailed }) => !isRead && !hasFailed);
    const pages = `, page${unread.length > 1 ? "s" : ""} ${ranges(unread.map(({ number }) => number))}`;
    const name = this.attachment.name + (this.attachment.pageCount > 1 ? pages : "");
    return unread.length ? [...remarks, element("li", element("b", name), "Not read.")] : remarks;
  }

  /** One request. Resolves to the document that these pages make. */
  async #read(sheets, options, signal, onpage) {
    const { attachment } = this;
    const pages = attachment.pageCount ? ranges(sheets.map(({ number }) => number)) : undefined;
    let text;
    try {
      const fields = { ...(await attachment.fields()), filename: attachment.name, ...options, pages };
      for await (const result of convert(fields, signal)) {
        if (result.object === "page") this.#show(result);
        else text = result.text;
        onpage();
      }
    } catch (error) {
      if (error.status === 400) this.#refuse(sheets, error);
      throw error;
    }
    return text;
  }

  #show(result) {
    this.#whole = null;
    let sheet = this.sheets.find(({ number }) => number === result.number);
    if (!sheet) {
      // The file's name said that it is one image, and it is not.
      sheet = new Sheet({ number: result.number, name: `${this.attachment.name}, page ${result.number}` });
      this.sheets.push(sheet);
    }
    if (!sheet.node.parentNode) this.node.lastChild.before(sheet.node);
    sheet.show(result);
  }

  #refuse(sheets, error) {
    for (const { number } of sheets.filter(({ isRead, hasFailed }) => !isRead && !hasFailed)) {
      this.#show({ number, source: "failed", problems: [error.message] });
    }
    blame(this.attachment, error);
  }
}
