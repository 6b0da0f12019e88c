// Talks to the server. Paths are relative, so that the page also works behind a proxy's prefix.

let authorization = {}; // in memory only: a reload forgets the key

export function useKey(key) {
  authorization = { Authorization: `Bearer ${key.trim()}` };
}

export const hasKey = () => "Authorization" in authorization;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function fetchModel() {
  const response = await request("v1/models");
  return (await response.json()).data[0];
}

/** Yields the chunks of each network read together, with the milliseconds since the request left. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({
    ...fields,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  });
  const headers = { "Content-Type": "application/json" };
  const start = performance.now();
  const response = await request("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    const events = lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim());
    const payloads = events.filter((data) => data !== "[DONE]").map((data) => JSON.parse(data));
    const chunks = payloads.filter((payload) => !payload.error);
    if (chunks.length) yield { chunks, elapsed: performance.now() - start };
    const error = payloads.find((payload) => payload.error)?.error;
    if (error) throw new Refusal(error.message, error.code);
    if (events.includes("[DONE]")) return;
  }
}

async function request(path, options = {}) {
  const headers = { ...options.headers, ...authorization };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server did not answer. Check that it is still running, then try again.");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null); // a proxy's error may not be JSON
  throw new Refusal(reply?.error?.message ?? `The server answered ${response.status}.`, response.status);
}
