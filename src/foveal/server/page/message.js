// The box in which a message is typed.

import { byId } from "./dom.js";

export const message = byId("message");
const hasKeyboard = matchMedia("(hover: hover)").matches;

/** On a touch screen, focus would raise a keyboard over the answer. */
export function focusMessage() {
  if (hasKeyboard) message.focus();
}

export function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

message.oninput = fitMessage;
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  message.form.requestSubmit();
};
addEventListener("resize", fitMessage);
