// Puts the page together: sends a message, stops an answer, and tries again.

import { clearRefusal } from "./chip.js";
import * as composer from "./composer.js";
import { asksForKey, connect, model, noteLoss, reportAndAsk } from "./connection.js";
import { button, byId } from "./dom.js";
import { focusMessage } from "./message.js";
import { announce, clearError, showError } from "./notices.js";
import { explainOverflow } from "./overflow.js";
import { Reading } from "./reading.js";
import { readSettings, useLowDetail } from "./settings.js";
import * as thread from "./thread.js";
import * as tray from "./tray.js";
import { Turn } from "./turn.js";
import { waiting } from "./waiting.js";

const REFUSALS = [400, 401, 413]; // the same request would be refused again

let running = null; // the AbortController of the answer in progress

async function start() {
  try {
    await connect();
    focusMessage();
    await tray.refresh();
  } catch (error) {
    reportAndAsk(error);
  }
}

/** The user may come back from restarting the server. */
function reconnect() {
  if (!running && !document.hidden && !asksForKey()) connect().then(tray.refresh).catch(noteLoss);
}

function send() {
  if (composer.isEmpty()) return;
  whileBusy(tray.check, (settings, signal) => {
    if (composer.isEmpty()) return;
    const draft = composer.takeDraft();
    const isDocument = model.readsDocuments && draft.attachments.length;
    const turn = isDocument ? new Reading(draft) : new Turn(draft);
    thread.add(turn);
    return run(turn, settings, signal);
  });
}

function retry(turn) {
  focusMessage();
  whileBusy(null, (settings, signal) => {
    thread.remove(turn);
    thread.add(turn);
    return run(turn, settings, signal);
  });
}

/** Does `work` once the server is there and any `check` has passed. Stop ends it at any stage. */
async function whileBusy(check, work) {
  const settings = !running && readSettings();
  if (!settings) return;
  const { signal } = (running = new AbortController());
  composer.setBusy(true);
  clearError();
  announce("Waiting for the answer.");
  try {
    await prepare(check, signal);
    await work(settings, signal);
  } catch (error) {
    if (!signal.aborted) reportAndAsk(error);
  } finally {
    stop(); // the server must not go on with an answer that nobody reads
    running = null;
    composer.setBusy(false);
  }
}

async function prepare(check, signal) {
  const [node, endWait] = waiting("Waiting for the server…");
  const stopped = new Promise((_, reject) => signal.addEventListener("abort", reject));
  byId("dock").prepend(node);
  await Promise.race([connect(signal).then(check), stopped]).finally(endWait);
}

async function run(turn, settings, signal) {
  const history = turn.historyIn(thread.turns);
  turn.actions.replaceChildren();
  turn.noteOmissions?.(thread.turns);
  turn.draft.attachments.forEach(clearRefusal);
  try {
    await turn.run(history, settings, signal);
    announce(turn.outcome);
  } catch (error) {
    const isRefused = REFUSALS.includes(error.status) && !turn.hasBegun;
    if (isRefused && composer.isEmpty()) edit(turn);
    else if (thread.turns.includes(turn)) announce(turn.outcome);
    const lowerDetail = () => {
      useLowDetail();
      if (thread.turns.includes(turn)) retry(turn);
      else send();
    };
    const canLower = settings.detail !== "low" && turn instanceof Turn;
    throw explainOverflow(error, turn, history, () => restart(turn), canLower && lowerDetail);
  } finally {
    if (!turn.isComplete) turn.actions.append(button("Retry", () => retry(turn), "button.retry"));
    if (!turn.hasBegun) turn.actions.append(button("Edit", () => edit(turn)));
    turn.node.classList.toggle("begun", turn.hasBegun);
    if (turn.hasBegun && thread.turns.includes(turn)) thread.forgetCleared();
  }
}

/** Moves a question that got no answer back to the composer, but never into another draft. */
function edit(turn) {
  if (!composer.isEmpty()) return showError("Send or clear the message that you are writing first.");
  thread.remove(turn);
  composer.setDraft(turn.draft);
  clearError();
  announce("The message is back in the box.");
  focusMessage();
}

/** Closing the connection is what makes the server drop the request. */
function stop() {
  running?.abort();
}

function restart(kept) {
  stop();
  thread.clear(kept);
  clearError();
  announce("New conversation.");
  focusMessage();
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  clearError();
  start();
};
// Buttons take each other's place, as Send and Stop do, so a double click's second half could land on another.
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
byId("stop").onclick = stop;
addEventListener("focus", reconnect);
addEventListener("visibilitychange", reconnect);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector(":popover-open")) stop();
});
// Nothing is stored in the browser, so leaving loses it all.
addEventListener("beforeunload", (event) => {
  if (!thread.isEmpty() || !composer.isEmpty()) event.preventDefault();
});
byId("dismiss").onclick = () => {
  clearError();
  focusMessage();
};
byId("restart").onclick = () => restart();
byId("undo").lastElementChild.onclick = () => {
  stop(); // an answer in progress has not seen what comes back
  thread.restore();
  announce("The conversation is back.");
  focusMessage();
};

start();
