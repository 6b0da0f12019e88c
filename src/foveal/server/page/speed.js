// An answer's speed as the browser saw it, so the first token's time includes the upload.

import { element } from "./dom.js";
import { duration, whole } from "./format.js";

/** `first` and `last` are arrivals of tokens: the milliseconds `elapsed`, and the `usage` by then. */
export function speedFigures(first, last) {
  const { prompt_tokens: prompt, completion_tokens: generated, prompt_tokens_details: details } = last.usage;
  const [tokens, ms] = [generated - first.usage.completion_tokens, last.elapsed - first.elapsed];
  const rate = tokens > 0 && ms > 0 ? (1000 * tokens) / ms : null; // a short answer may arrive in one piece
  return [
    figure(duration(first.elapsed), "to first token"),
    figure(rate === null ? "–" : rate < 100 ? rate.toFixed(1) : whole(rate), "tokens/s"),
    figure(whole(generated), "generated"),
    figure(`${whole(details.cached_tokens)} of ${whole(prompt)}`, "prompt tokens cached"),
  ];
}

const figure = (value, meaning) => element("li", element("b", value), ` ${meaning}`);
