// A PDF that the user chose. The server draws its pages, and those that are chosen are sent as images.

import { Refusal, render } from "./api.js";
import { contentPart, problemWith, readDataUrl } from "./files.js";
import { count, fileSize, sentence } from "./format.js";
import { ImagePreview } from "./preview.js";

const BATCH = 8; // the most pages that the server draws at a time
const CHOSEN_AT_FIRST = 10;

export class Pdf {
  #file;
  #dataUrl;
  #password;
  #refusal; // why the server could not open it
  #opening;
  #mostPages;
  #released = new AbortController();
  #thumbnails = new Map(); // for each batch's first page, a promise of the batch
  #drawn = new Map(); // pages at full size, by their numbers
  #pages = new Map();
  pageCount = 0;
  chosen = [];
  preview = { still: () => this.thumbnail(1) };

  constructor(file) {
    this.#file = file;
    this.name = file.name;
  }

  get facts() {
    const all = count(this.pageCount, "page");
    const pages = this.chosen.length === this.pageCount ? all : `${this.chosen.length} of ${all}`;
    return `PDF · ${this.pageCount ? pages : fileSize(this.#file.size)}`;
  }

  get problem() {
    if (!this.pageCount) return problemWith(this.#file) ?? this.#refusal;
    if (!this.chosen.length) return "Choose at least one page.";
    return this.chosen.length > this.#mostPages ? `Choose at most ${count(this.#mostPages, "page")}.` : null;
  }

  get isLocked() {
    return !this.pageCount && /password/.test(this.#refusal);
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

  unlockWith(password) {
    [this.#password, this.#refusal] = [password, null];
  }

  /** A canvas, or null if the page could not be drawn. */
  async thumbnail(number) {
    const first = number - ((number - 1) % BATCH);
    if (!this.#thumbnails.has(first)) {
      const pages = Array.from({ length: Math.min(BATCH, this.pageCount - first + 1) }, (_, i) => first + i);
      if (!pages.length) return null;
      this.#thumbnails.set(first, this.#render({ pages, thumbnails: true }));
    }
    const reply = await this.#thumbnails.get(first).catch(() => void this.#thumbnails.delete(first));
    const url = reply?.pages[number - first].url;
    return url ? new ImagePreview(url).still() : null;
  }

  /** The chosen pages after it are drawn too, since each request carries the whole file. */
  async draw(number, signal) {
    if (!this.#drawn.has(number)) {
      const pages = this.chosen.filter((each) => each >= number && !this.#drawn.has(each)).slice(0, BATCH);
      const reply = await this.#render({ pages }, signal);
      pages.forEach((each, index) => this.#drawn.set(each, reply.pages[index]));
    }
    return this.#drawn.get(number);
  }

  release() {
    this.#released.abort();
  }

  async #count() {
    try {
      ({ count: this.pageCount, max_pages: this.#mostPages } = await this.#render({}));
      const length = Math.min(this.pageCount, this.#mostPages, CHOSEN_AT_FIRST);
      this.chosen = Array.from({ length }, (_, index) => index + 1);
    } catch (error) {
      if (this.#released.signal.aborted) return;
      if (error.status !== 400 && error.status !== 413) throw error;
      this.#refusal = sentence(error.message);
    }
  }

  async #render(fields, signal = this.#released.signal) {
    this.#dataUrl ??= await readDataUrl(this.#file);
    return render("pages", { file_data: this.#dataUrl, password: this.#password, ...fields }, signal);
  }
}

/** It has its `preview`, its `notes` and its `text` layer once it has been sent. */
class Page {
  modality = "image";

  constructor(pdf, number) {
    this.attachment = pdf;
    this.number = number;
    this.name = `${pdf.name}, page ${number}`;
  }

  async contentPart(detail, signal) {
    const { url, text, notes, error } = await this.attachment.draw(this.number, signal);
    if (error) throw Object.assign(new Refusal(`${this.name}: ${error}`, 400), { about: [this.attachment] });
    [this.text, this.notes] = [text, notes];
    this.preview ??= new ImagePreview(url);
    return contentPart(this, url, detail);
  }
}
