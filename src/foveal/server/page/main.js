// Puts the page together: finds the model, sends a message, stops an answer.

import { fetchModel, hasKey, streamChat, useKey } from "./api.js";
import { limitBodies } from "./attachment.js";
import * as composer from "./composer.js";
import { byId } from "./dom.js";
import { announce, clearError, showError } from "./notices.js";
import { readSettings } from "./settings.js";
import * as thread from "./thread.js";
import { Turn } from "./turn.js";

let running = null; // the AbortController of the answer in progress

async function connect() {
  try {
    const model = await fetchModel();
    byId("model").textContent = byId("model").title = model.id;
    limitBodies(model.max_body_bytes);
    composer.accept(model.input_modalities);
    byId("key-form").hidden = true;
    byId("key").value = "";
    composer.focus();
  } catch (error) {
    report(error);
  }
}

async function send() {
  const settings = !running && !composer.isEmpty() && readSettings();
  if (!settings) return;
  const turn = new Turn(composer.takeDraft(), thread.attachments());
  thread.add(turn);
  running = new AbortController();
  const { signal } = running;
  composer.setBusy(true);
  clearError();
  announce("Waiting for the answer.");
  try {
    const messages = (await Promise.all(thread.turns.map((each) => each.messages(settings.detail)))).flat();
    for await (const arrival of streamChat({ messages, ...settings.sampling }, signal)) turn.receive(arrival);
    announce(turn.end());
  } catch (error) {
    if (thread.turns.includes(turn)) cutShort(turn, signal.aborted ? null : error);
  } finally {
    stop(); // the server must not go on with an answer that nobody reads
    running = null;
    composer.setBusy(false);
  }
}

/** A question that got no answer goes back to the composer, to be changed or sent again. */
function cutShort(turn, error) {
  if (error) report(error); // first, while the thread still has the files that it may speak of
  if (turn.hasBegun) {
    announce(turn.end(error ? "failed" : "stopped"));
  } else {
    thread.removeLast();
    composer.restoreDraft(turn.draft);
    announce("The message is back in the box.");
  }
}

/** Closing the connection is what makes the server drop the request. */
function stop() {
  running?.abort();
}

function report(error) {
  if (error.status !== 401) return showError(withFileName(error.message));
  if (hasKey()) showError("The server did not accept that key.");
  byId("key-form").hidden = false;
  byId("key").focus();
  byId("key").select();
}

/** The server knows a file only by its place in the conversation, as in "image 2: ...". */
function withFileName(message) {
  return message.replace(/^(image|video) (\d+)(?=:)/, (place, modality, number) => {
    const files = thread.attachments().filter((attachment) => attachment.modality === modality);
    return files[number - 1]?.name ?? place;
  });
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  clearError();
  connect();
};
byId("stop").onclick = (event) => {
  if (event.detail < 2) stop(); // the second half of a double click on Send lands here
};
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector(":popover-open")) stop();
});
byId("dismiss").onclick = () => {
  clearError();
  composer.focus();
};
byId("restart").onclick = () => {
  stop();
  thread.clear();
  clearError();
  announce("New conversation.");
  composer.focus();
};

connect();
