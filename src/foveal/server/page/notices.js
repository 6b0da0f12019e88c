// Errors for everyone, and announcements for screen readers.

import { button, byId } from "./dom.js";

let subjects = [];

/** `about` lists the attachments at fault, and `remedies` maps a button's text to what it does. */
export function showError(text, { about = [], remedies = {} } = {}) {
  subjects = about;
  byId("error").hidden = !text;
  byId("error-text").textContent = text;
  byId("remedies").replaceChildren(...Object.entries(remedies).map(([name, act]) => button(name, act)));
}

export const clearError = () => showError("");

export function clearErrorAbout(attachment) {
  if (subjects.includes(attachment)) clearError();
}

export function announce(text) {
  byId("status").textContent = text;
}
