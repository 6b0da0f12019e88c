// How numbers and messages are spelt.

export const whole = (number) => Math.round(number).toLocaleString("en");

export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

export const dimensions = ([width, height]) => `${width} × ${height}`;

export const duration = (ms) => (ms < 999.5 ? `${whole(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

export const fileSize = (bytes) =>
  bytes < 999_000 ? `${Math.ceil(bytes / 1000)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;

export function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

export const wait = (seconds) =>
  seconds < 60 ? `${seconds} s` : `${Math.floor(seconds / 60)} min ${seconds % 60} s`;

export const sentence = (words) => words.replace(/^./, (first) => first.toUpperCase()).replace(/\.?$/, ".");
