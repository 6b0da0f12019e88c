// Errors for everyone, and announcements for screen readers.

import { byId } from "./dom.js";

export function showError(text) {
  byId("error").hidden = false;
  byId("error-text").textContent = text;
}

export function clearError() {
  byId("error").hidden = true;
  byId("error-text").textContent = "";
}

export function announce(text) {
  byId("status").textContent = text;
}
