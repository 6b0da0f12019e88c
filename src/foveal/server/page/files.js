// What kind of file it is, and how it is sent.

import { maxBodyBytes } from "./api.js";
import { fileSize } from "./format.js";

// A browser often gives no type for a format that it cannot show, although the server reads it.
const EXTENSIONS = {
  image: ["avif", "bmp", "gif", "heic", "heif", "jpeg", "jpg", "png", "tif", "tiff", "webp"],
  video: ["3gp", "m4v", "mkv", "mov", "mp4", "webm"],
  pdf: ["pdf"],
};
const TYPES = {
  image: ["image/*"],
  video: ["video/mp4", "video/quicktime", "video/webm"],
  pdf: ["application/pdf"],
};
const MAY_HAVE_PAGES = /[./](pdf|tiff?|hei[cf])$/i;
const LONG_URL = 256_000; // characters
const PAGES_OF_A_QUESTION = 10; // at first, since all of them share the model's context

const dataUrls = new WeakMap(); // by file
let modalities = ["image", "video"]; // until the server says which

export const limits = { pages: Infinity, pagesAtFirst: PAGES_OF_A_QUESTION, pagesAtOnce: Infinity };

const modalityOf = (kind) => (kind === "pdf" ? "image" : kind);

export function followLimits(model) {
  modalities = model.input_modalities.filter((each) => each === "image" || !model.readsDocuments);
  limits.pagesAtOnce = model.max_pages;
  limits.pages = model.readsDocuments ? Infinity : model.max_pages; // a long document takes several requests
  limits.pagesAtFirst = Math.min(limits.pages, model.readsDocuments ? Infinity : PAGES_OF_A_QUESTION);
}

export const pickerFilter = () =>
  Object.keys(TYPES)
    .filter((kind) => modalities.includes(modalityOf(kind)))
    .flatMap((kind) => [...TYPES[kind], ...EXTENSIONS[kind].map((ending) => `.${ending}`)])
    .join();

/** "image", "video", "pdf" or undefined. */
export function kindOf(file) {
  const ending = file.name.split(".").pop().toLowerCase();
  const kinds = Object.keys(EXTENSIONS);
  return (
    kinds.find((kind) => file.type.startsWith(`${kind}/`) || TYPES[kind].includes(file.type)) ??
    kinds.find((kind) => EXTENSIONS[kind].includes(ending))
  );
}

export const mayHavePages = ({ name, type }) => MAY_HAVE_PAGES.test(type) || MAY_HAVE_PAGES.test(name);

/** Why the file cannot be sent, or null. */
export function problemWith(file) {
  const modality = modalityOf(kindOf(file));
  const most = Math.floor(maxBodyBytes * 0.75); // base64 adds a third
  if (!modality) return "This is not an image, a clip or a PDF.";
  if (!modalities.includes(modality)) return `This model takes no ${modality} input.`;
  return file.size > most ? `Too large to send (${fileSize(file.size)}; at most ${fileSize(most)}).` : null;
}

export async function dataUrlOf(file) {
  if (!dataUrls.has(file)) dataUrls.set(file, await readDataUrl(file));
  return dataUrls.get(file);
}

function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    const failure = new Error(`${file.name} could not be read. Has it moved or changed?`);
    reader.onerror = () => reject(Object.assign(failure, { about: [] }));
    reader.readAsDataURL(file);
  });
}

/** At low detail the model sees few pixels, so a large picture is sent as its preview. */
export async function contentPart({ modality, preview }, url, detail) {
  if (modality === "image" && detail === "low" && url.length > LONG_URL) {
    const reduced = (await preview.still())?.toDataURL("image/jpeg", 0.85);
    if (reduced?.length < url.length) url = reduced;
  }
  const type = `${modality}_url`;
  return { type, [type]: { url, detail } };
}
