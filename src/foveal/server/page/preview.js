// Decodes files in the browser. `still` resolves to a canvas, or to null where the browser cannot.

const IMAGE_EDGE = 1024;
const FRAME_EDGE = 256;
const PATIENCE_MS = 15_000; // a decoder may give up on a clip without any event
const [ANNOUNCED_MS, UNANNOUNCED_MS] = [5000, 1000]; // for a frame, which a hidden tab never announces
const SAME_FRAME_SECONDS = 0.004;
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
  #origin = 0; // the first frame's time, from which the server counts
  #announcesFrames = false;
  #isUsable; // a promise that also queues the seeks, since the element shows one frame at a time

  constructor(file) {
    const video = Object.assign(this.#video, { muted: true, playsInline: true, preload: "auto" });
    video.src = URL.createObjectURL(file);
    this.#isUsable = this.#load();
  }

  still(seconds = 0) {
    if (!this.#stills.has(seconds)) {
      const [video, before] = [this.#video, this.#isUsable];
      const still = before.then((isUsable) => (isUsable ? this.#capture(seconds) : null));
      this.#isUsable = still.then(() => !video.error && !video.seeking && before);
      this.#stills.set(seconds, still);
    }
    return this.#stills.get(seconds);
  }

  release() {
    this.#isUsable.then(() => URL.revokeObjectURL(this.#video.src));
  }

  async #load() {
    const video = this.#video;
    const first = nextFrameTime(video);
    // A clip whose sound alone is playable loads without an error, but has no width.
    if (!(await reaches(video, "loadeddata")) || !video.videoWidth) return false;
    const time = await within(ANNOUNCED_MS, first);
    [this.#origin, this.#announcesFrames] = [time ?? video.currentTime, time !== undefined];
    return true;
  }

  /** No picture is better than that of another frame. */
  async #capture(seconds) {
    const [video, wanted] = [this.#video, this.#origin + seconds];
    let time;
    // Where times begin late, the browser's idea of the end is early, and moves on with each seek to it.
    for (let end = -1; end < wanted && end !== video.duration; ) {
      end = video.duration;
      const shown = nextFrameTime(video); // "seeked" can come while the element still holds the frame before
      video.currentTime = wanted + INTO_FRAME_SECONDS;
      if (!(await reaches(video, "seeked"))) return null;
      time = await within(this.#announcesFrames ? ANNOUNCED_MS : UNANNOUNCED_MS, shown);
    }
    if (Math.abs((time ?? video.currentTime) - wanted) > SAME_FRAME_SECONDS) return null;
    return shrunk(video, video.videoWidth, video.videoHeight, FRAME_EDGE);
  }
}

const nextFrameTime = (video) =>
  new Promise((resolve) => video.requestVideoFrameCallback?.((_, { mediaTime }) => resolve(mediaTime)));

const within = (ms, promise) => Promise.race([promise, new Promise((resolve) => setTimeout(resolve, ms))]);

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
