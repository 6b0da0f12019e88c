// A file that may have pages, such as a PDF or a TIFF. The server counts them and draws them.

import { Refusal, render } from "./api.js";
import { blame } from "./chip.js";
import { contentPart, dataUrlOf, kindOf, limits, problemWith } from "./files.js";
import { count, fileSize, sentence } from "./format.js";
import { ImagePreview } from "./preview.js";

const BATCH = 8; // the most pages that the server draws at a time
const THUMBNAIL_EDGE = 320;
const VIEW_EDGE = 2400; // small print is legible when a page is enlarged

export class PagedFile {
  #password;
  #obstacle; // why the server could not open it
  #opening;
  #released = new AbortController();
  #drawings = new Map(); // promises, by a page's number and size
  #pages = new Map();
  pageCount = 0;
  chosen = [];
  mistyped = null; // what is wrong with the numbers that were typed
  refusal = null;
  preview = { still: () => this.thumbnail(1) };

  constructor(file) {
    this.file = file;
    this.name = file.name;
    this.isPdf = kindOf(file) === "pdf";
  }

  get isOneImage() {
    return !this.isPdf && this.pageCount === 1;
  }

  get facts() {
    const all = count(this.pageCount, "page");
    const pages = this.chosen.length === this.pageCount ? all : `${this.chosen.length} of ${all}`;
    const hasPages = this.pageCount && !this.isOneImage;
    return `${this.isPdf ? "PDF" : "Image"} · ${hasPages ? pages : fileSize(this.file.size)}`;
  }

  get problem() {
    return problemWith(this.file) ?? (this.pageCount ? this.#problemWithChoice() : this.#obstacle);
  }

  get isLocked() {
    return !this.pageCount && /password/.test(this.#obstacle);
  }

  get items() {
    return this.chosen.map((number) => {
      if (!this.#pages.has(number)) this.#pages.set(number, new Page(this, number));
      return this.#pages.get(number);
    });
  }

  /** Counts the pages. A fault of the file's becomes its `problem`. After any other, call this again. */
  async open() {
    if (this.pageCount || this.problem) return;
    await (this.#opening ??= this.#count().finally(() => (this.#opening = null)));
  }

  isLockedAgainst(password) {
    return this.isLocked && password === this.#password;
  }

  unlockWith(password) {
    [this.#password, this.#obstacle] = [password, null];
  }

  /** Those by which a request sends the whole file. */
  async fields() {
    return { file_data: await dataUrlOf(this.file), password: this.#password };
  }

  /** A canvas, or null if the page could not be drawn. */
  async thumbnail(number) {
    const next = Array.from({ length: BATCH }, (_, index) => number + index);
    const pages = next.filter((each) => each <= this.pageCount);
    const drawn = pages.length && (await this.#draw(pages, THUMBNAIL_EDGE).catch(() => null));
    return drawn?.url ? new ImagePreview(drawn.url).still() : null;
  }

  /** Without an `edge`, it is as the model gets it. */
  draw(number, edge, signal) {
    return this.#draw([number, ...this.chosen.filter((each) => each > number)], edge, signal);
  }

  release() {
    this.#released.abort();
  }

  #problemWithChoice() {
    if (this.mistyped) return this.mistyped;
    if (!this.chosen.length) return "Choose at least one page.";
    return this.chosen.length > limits.pages ? `Choose at most ${count(limits.pages, "page")}.` : null;
  }

  /** Gives the first of `numbers`. Others are drawn with it, since each request carries the whole file. */
  #draw(numbers, edge, signal) {
    const key = (number) => `${number} ${edge}`;
    if (!this.#drawings.has(key(numbers[0]))) {
      const pages = numbers.filter((each) => !this.#drawings.has(key(each))).slice(0, BATCH);
      const reply = this.#render({ pages, edge }, signal);
      for (const [index, each] of pages.entries()) {
        const drawing = reply.then(({ pages }) => pages[index]);
        this.#drawings.set(key(each), drawing);
        drawing.catch(() => this.#drawings.delete(key(each)));
      }
    }
    return this.#drawings.get(key(numbers[0]));
  }

  async #count() {
    const password = this.#password;
    try {
      this.pageCount = (await this.#render({})).count;
      const length = Math.min(this.pageCount, limits.pagesAtFirst);
      this.chosen = Array.from({ length }, (_, index) => index + 1);
      this.#password = password;
    } catch (error) {
      if (this.#released.signal.aborted) return;
      if (error.status !== 400 && error.status !== 413) throw error;
      if (password !== this.#password) return this.#count(); // another has been typed meanwhile
      this.#obstacle = sentence(error.message);
    }
  }

  async #render(fields, signal = this.#released.signal) {
    return render("pages", { ...(await this.fields()), ...fields }, signal);
  }
}

/** It has its `preview` and its `notes` once it has been sent. */
class Page {
  modality = "image";

  constructor(attachment, number) {
    this.attachment = attachment;
    this.number = number;
    this.name = attachment.isOneImage ? attachment.name : `${attachment.name}, page ${number}`;
  }

  async contentPart(detail, signal) {
    const { attachment } = this;
    // A photo's own file is far smaller than a lossless drawing of it.
    const edge = attachment.isOneImage ? VIEW_EDGE : undefined;
    const { url, notes, error } = await attachment.draw(this.number, edge, signal);
    if (error) throw blame(attachment, new Refusal(error, 400), this.name);
    this.notes = notes;
    this.preview ??= new ImagePreview(url);
    return contentPart(this, edge ? await dataUrlOf(attachment.file) : url, detail);
  }

  async picture() {
    return (await this.attachment.draw(this.number, VIEW_EDGE)).url;
  }
}
