// A file that the user chose, and how it is sent.

import { fileSize } from "./format.js";
import { ClipPreview, ImagePreview } from "./preview.js";

// A browser often gives no type for a format that it cannot show, although the server reads it.
const EXTENSIONS = {
  image: ["avif", "bmp", "gif", "heic", "heif", "jpeg", "jpg", "png", "tif", "tiff", "webp"],
  video: ["3gp", "m4v", "mkv", "mov", "mp4", "webm"],
};
const TYPES = { image: ["image/*"], video: ["video/mp4", "video/quicktime", "video/webm"] };
const LONGEST_BODY = 466e6; // near the longest string that browsers hold
let maxBodyBytes = LONGEST_BODY;

export function limitBodies(bytes) {
  maxBodyBytes = Math.min(bytes ?? Infinity, LONGEST_BODY);
}

export const pickerFilter = (modalities) =>
  modalities.flatMap((kind) => [...TYPES[kind], ...EXTENSIONS[kind].map((ending) => `.${ending}`)]).join();

export class Attachment {
  #file;
  #dataUrl;

  /** Throws if the file is of none of the model's `modalities`, or cannot be sent. */
  constructor(file, modalities) {
    this.#file = file;
    this.name = file.name;
    this.size = fileSize(file.size);
    this.modality = modalityOf(file);
    if (!this.modality) throw new Error(`${file.name} is neither an image nor a clip.`);
    if (!modalities.includes(this.modality)) {
      throw new Error(`${file.name} was left out: this model takes no ${this.modality} input.`);
    }
    const most = Math.floor(maxBodyBytes * 0.75); // base64 adds a third
    if (file.size > most) {
      throw new Error(`${file.name} is too large to send (${this.size}; at most ${fileSize(most)}).`);
    }
    this.preview = this.modality === "video" ? new ClipPreview(file) : new ImagePreview(file);
  }

  async contentPart(detail) {
    this.#dataUrl ??= await readDataUrl(this.#file);
    const type = `${this.modality}_url`;
    return { type, [type]: { url: this.#dataUrl, detail } };
  }
}

function modalityOf(file) {
  const ending = file.name.split(".").pop().toLowerCase();
  const kinds = Object.keys(EXTENSIONS);
  return (
    kinds.find((kind) => file.type.startsWith(`${kind}/`)) ??
    kinds.find((kind) => EXTENSIONS[kind].includes(ending))
  );
}

function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read. Has it moved or changed?`));
    reader.readAsDataURL(file);
  });
}
