// Decodes files in the browser. `still` resolves to a canvas, or to null where the browser cannot.

const IMAGE_EDGE = 1024;
const FRAME_EDGE = 256;
const PATIENCE_MS = 15_000; // a decoder may give up on a clip without any event
const SHOWN_MS = 1000; // a hidden tab announces no frames
const INTO_FRAME_SECONDS = 0.001; // a seek to a frame's exact start may round to the one before

export class ImagePreview {
  #still;

  /** `source` is a file or a data URL. */
  constructor(source) {
    this.#still = decodeImage(source);
  }

  still() {
    return this.#still;
  }

  release() {}
}

export class ClipPreview {
  #video = document.createElement("video");
  #stills = new Map();
  #isUsable; // a promise that also queues the seeks, since the element shows one frame at a time

  constructor(file) {
    const video = Object.assign(this.#video, { muted: true, playsInline: true, preload: "auto" });
    video.src = URL.createObjectURL(file);
    // A clip whose sound alone is playable loads without an error, but has no width.
    this.#isUsable = reaches(video, "loadedmetadata").then((loaded) => loaded && video.videoWidth > 0);
  }

  still(seconds = 0) {
    if (!this.#stills.has(seconds)) {
      const still = this.#isUsable.then((isUsable) => (isUsable ? this.#capture(seconds) : null));
      this.#isUsable = still.then(Boolean);
      this.#stills.set(seconds, still);
    }
    return this.#stills.get(seconds);
  }

  release() {
    this.#isUsable.then(() => URL.revokeObjectURL(this.#video.src));
  }

  async #capture(seconds) {
    const video = this.#video;
    // "seeked" can come while the element still holds the frame before.
    const shown = new Promise((resolve) => video.requestVideoFrameCallback?.(resolve));
    video.currentTime = seconds + INTO_FRAME_SECONDS;
    const arrived = await reaches(video, "seeked");
    await Promise.race([shown, new Promise((resolve) => setTimeout(resolve, SHOWN_MS))]);
    return arrived ? shrunk(video, video.videoWidth, video.videoHeight, FRAME_EDGE) : null;
  }
}

export function shrunk(source, width, height, edge) {
  const scale = Math.min(1, edge / Math.max(width, height));
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [width, height].map((side) => Math.max(1, Math.round(side * scale)));
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.fillStyle = "white"; // what the server puts behind transparency by default
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(source, 0, 0, canvas.width, canvas.height);
  return canvas;
}

async function decodeImage(source) {
  const image = new Image();
  image.src = source instanceof Blob ? URL.createObjectURL(source) : source;
  try {
    await image.decode();
    return shrunk(image, image.naturalWidth, image.naturalHeight, IMAGE_EDGE);
  } catch {
    return null;
  } finally {
    URL.revokeObjectURL(image.src);
  }
}

function reaches(video, event) {
  return new Promise((resolve) => {
    video[`on${event}`] = () => resolve(true);
    video.onerror = () => resolve(false);
    setTimeout(resolve, PATIENCE_MS, false);
  });
}
