// Talks to the server. Paths are relative, so that the page also works behind a proxy's prefix.

const LONGEST_BODY = 466e6; // near the longest string that browsers hold
const UNREACHABLE = "The server did not answer. Check that it is still running, then try again.";

export let maxBodyBytes = LONGEST_BODY;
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

export async function fetchModel(signal) {
  const [model] = (await json(await request("v1/models", { signal }))).data;
  maxBodyBytes = Math.min(model.max_body_bytes ?? Infinity, LONGEST_BODY);
  return { ...model, readsDocuments: typeof model.document_prompt === "string" }; // The prompt may be empty.
}

/** Why the server cannot answer now, or null if it can. */
export const fetchTrouble = (signal) =>
  request("health", { signal }).then(
    () => null,
    (error) => (error.status === 503 ? error.message : null),
  );

/** `what` is "markdown" or "pages". */
export const render = async (what, fields, signal) => json(await post(`render/${what}`, fields, signal));

/** Yields the chunks of each network read together, with the milliseconds since the request left. */
export async function* streamChat(fields, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const start = performance.now();
  for await (const chunks of stream("v1/chat/completions", { ...fields, ...streaming }, signal)) {
    yield { chunks, elapsed: performance.now() - start };
  }
}

/** Yields each page's result, and then the document's. */
export async function* convert(fields, signal) {
  for await (const results of stream("v1/convert", fields, signal)) yield* results;
}

async function* stream(path, fields, signal) {
  const response = await post(path, fields, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error("The connection was lost before the answer ended.");
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    const events = lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim());
    const payloads = events.filter((data) => data !== "[DONE]").map((data) => JSON.parse(data));
    const chunks = payloads.filter((payload) => !payload.error);
    if (chunks.length) yield chunks;
    const error = payloads.find((payload) => payload.error)?.error;
    if (error) throw new Refusal(error.message, error.code);
    if (events.includes("[DONE]")) return;
  }
}

/** A body that is too large is not sent, since a refusal during the upload looks like a lost connection. */
function post(path, fields, signal) {
  const body = JSON.stringify(fields);
  if (body.length > maxBodyBytes) throw new Refusal("The request is larger than the server accepts.", 413);
  return request(path, { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
}

const json = (response) =>
  response.json().catch(() => {
    throw new Error(UNREACHABLE);
  });

async function request(path, options = {}) {
  const headers = { ...options.headers, ...authorization };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null); // a proxy's error may not be JSON
  const plainly = response.status > 501 ? UNREACHABLE : `The server answered ${response.status}.`;
  throw new Refusal(reply?.error?.message ?? plainly, response.status);
}
