// Finds the server's model, asks for the API key, and tells of what goes wrong with either.

import { fetchModel, hasKey, useKey } from "./api.js";
import { byId } from "./dom.js";
import { accept } from "./files.js";
import { showError } from "./notices.js";
import { liftTokenLimit } from "./settings.js";

const [form, key, label] = ["key-form", "key", "model"].map(byId);

/** Null until the server has answered, and after it has failed to: it may come back with another. */
export let model = null;

/** A key that has been typed is used, whichever button was pressed. */
export async function connect(signal) {
  if (model) return;
  if (key.value && key.checkValidity()) useKey(key.value);
  model = await fetchModel(signal);
  label.textContent = label.title = model.id;
  form.hidden = true;
  key.value = "";
  accept(model.input_modalities);
  if (model.document_prompt) {
    liftTokenLimit();
    byId("message").placeholder = "Prompt (optional)";
  }
}

export function report(error) {
  const isLost = !error.status && !error.about;
  if (isLost || error.status === 401 || error.status > 501) {
    model = null;
    label.textContent = label.title = "Not connected";
  }
  if (error.status !== 401) return showError(error.message, error);
  if (hasKey()) showError("The server did not accept that key.");
  form.hidden = false;
  key.focus();
  key.select();
}
