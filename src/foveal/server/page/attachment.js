// An image or a clip that the user chose.
//
// The model sees an attachment as `items`, each with a `name`, a `modality`, a `preview`, a `contentPart`
// and its `attachment`. An image or a clip is its own only item, and a PDF has one for each chosen page.

import { contentPart, kindOf, problemWith, readDataUrl } from "./files.js";
import { fileSize } from "./format.js";
import { ClipPreview, ImagePreview } from "./preview.js";

export class Attachment {
  #file;
  #dataUrl;
  attachment = this;
  items = [this];

  constructor(file) {
    this.#file = file;
    this.name = file.name;
    this.modality = kindOf(file);
    this.facts = `${this.modality === "video" ? "Clip" : "Image"} · ${fileSize(file.size)}`;
    this.preview = this.modality === "video" ? new ClipPreview(file) : new ImagePreview(file);
  }

  get problem() {
    return problemWith(this.#file);
  }

  async contentPart(detail) {
    this.#dataUrl ??= await readDataUrl(this.#file);
    return contentPart(this, this.#dataUrl, detail);
  }

  release() {
    this.preview.release();
  }
}
