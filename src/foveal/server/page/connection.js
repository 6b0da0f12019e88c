// Finds the server's model, asks for the API key, and tells of what goes wrong with either.

import { fetchModel, hasKey, useKey } from "./api.js";
import { byId } from "./dom.js";
import { followLimits } from "./files.js";
import { showError } from "./notices.js";
import { fitSettings } from "./settings.js";

const [form, key, label] = ["key-form", "key", "model"].map(byId);

/** As the server last described it. */
export let model = null;

/** It asks each time, since the server may have been started again with another model. */
export async function connect(signal) {
  // A key that has been typed is used, whichever button was pressed.
  if (key.value && key.checkValidity()) useKey(key.value);
  model = await fetchModel(signal);
  label.textContent = label.title = model.id;
  form.hidden = true;
  key.value = "";
  followLimits(model);
  fitSettings(model.readsDocuments);
  byId("message").placeholder = model.readsDocuments ? "Prompt (optional)" : "Ask a question";
  byId("welcome").classList.toggle("documents", model.readsDocuments);
}

export function noteLoss() {
  label.textContent = label.title = "Not connected";
}

export const asksForKey = () => !form.hidden;

/** For work that the user does not wait for. The focus stays, as they may be typing elsewhere. */
export function report(error) {
  const isLost = !error.status && !error.about;
  if (isLost || error.status === 401 || error.status > 501) noteLoss();
  if (error.status !== 401) return showError(error.message, error);
  if (hasKey()) showError("The server did not accept that key.");
  form.hidden = false;
}

/** For work that the user waits for, so that a missing key is the next thing to type. */
export function reportAndAsk(error) {
  report(error);
  if (error.status !== 401) return;
  key.focus();
  key.select();
}
