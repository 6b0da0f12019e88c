// What is shown until the first token: the time gone, and why the server is not ready, if it is not.

import { fetchTrouble } from "./api.js";
import { element } from "./dom.js";
import { wait } from "./format.js";

const FIRST_CHECK_SECONDS = 2;

/** Returns the node, and the function that ends it. */
export function waiting(words) {
  const [time, trouble] = [element("span.time"), element("small")];
  const node = element("p.waiting", words, " ", time, trouble);
  const [start, ended] = [performance.now(), new AbortController()];
  let shouldCheck = true;

  const timer = setInterval(async () => {
    const seconds = Math.round((performance.now() - start) / 1000);
    time.textContent = wait(seconds);
    if (!shouldCheck || seconds < FIRST_CHECK_SECONDS) return;
    shouldCheck = false;
    const cause = await fetchTrouble(ended.signal);
    trouble.textContent = cause && `The server is not ready. ${cause}`;
    shouldCheck = Boolean(cause);
  }, 1000);

  function end() {
    clearInterval(timer);
    ended.abort();
    node.remove();
  }

  return [node, end];
}
