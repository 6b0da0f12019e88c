// An image or a clip that the user chose.
//
// The model sees an attachment as `items`, each with a `name`, a `modality`, a `preview`, a `contentPart`
// and its `attachment`. An image or a clip is its own only item, and a PDF has one for each chosen page.
// An attachment with a `problem` cannot be sent. Its `refusal` is what the server last said against it.

import { contentPart, dataUrlOf, kindOf, problemWith } from "./files.js";
import { fileSize } from "./format.js";
import { ClipPreview, ImagePreview } from "./preview.js";

export class Attachment {
  #file;
  attachment = this;
  items = [this];
  number = 1; // as a page
  refusal = null;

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
    return contentPart(this, await this.picture(), detail);
  }

  async fields() {
    return { file_data: await this.picture() };
  }

  picture() {
    return dataUrlOf(this.#file);
  }

  release() {
    this.preview.release();
  }
}
