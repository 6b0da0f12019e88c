// The settings panel. An empty field leaves the choice to the server.

import { byId } from "./dom.js";

const CHAT_TOKENS = byId("max-tokens").defaultValue;

const panel = byId("settings");
panel.onsubmit = (event) => event.preventDefault();

export function useLowDetail() {
  byId("detail").value = "low";
}

/** A page takes far more tokens than a chat's answer, and the server chooses how to read it. */
export function fitSettings(readsDocuments) {
  const limit = byId("max-tokens");
  limit.defaultValue = readsDocuments ? "" : CHAT_TOKENS; // a limit that the user has set stays
  limit.placeholder = readsDocuments ? "Default" : "No limit";
  for (const node of panel.querySelectorAll(".chat-only")) node.hidden = readsDocuments;
}

/** Null if a field is invalid; the panel then opens on it. */
export function readSettings() {
  if (!panel.checkValidity()) {
    panel.togglePopover(true);
    panel.reportValidity();
    return null;
  }
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return {
    detail: byId("detail").value,
    sampling: { max_tokens: number("max-tokens"), temperature: number("temperature") },
  };
}
