// The message being written: its text, and files that are picked, pasted or dropped.

import { byId } from "./dom.js";
import { pickerFilter } from "./files.js";
import { fitMessage, focusMessage, message } from "./message.js";
import * as tray from "./tray.js";

const picker = byId("picker");

export const isEmpty = () => !message.value.trim() && !tray.attachments().length;

export function takeDraft() {
  const draft = { text: message.value.trim(), attachments: tray.attachments() };
  setDraft({ text: "", attachments: [] });
  return draft;
}

export function setDraft({ text, attachments }) {
  message.value = text;
  fitMessage();
  tray.set(attachments);
}

export function setBusy(isBusy) {
  const [shown, hidden] = (isBusy ? ["stop", "send"] : ["send", "stop"]).map(byId);
  if (document.activeElement === hidden) focusMessage();
  shown.hidden = false;
  hidden.hidden = true;
  document.body.classList.toggle("busy", isBusy);
}

function attach(files) {
  tray.attach(files);
  focusMessage();
}

byId("attach").onclick = byId("choose").onclick = () => {
  picker.accept = pickerFilter();
  picker.click();
};
picker.onchange = () => {
  attach(picker.files);
  picker.value = ""; // or choosing the same file again would fire no event
};

addEventListener("paste", (event) => {
  const { files } = event.clipboardData;
  if (!files.length) return;
  const text = event.clipboardData.getData("text/plain");
  // A file manager adds the files' names or paths as text.
  const isName = (line) => !line || [...files].some(({ name }) => line.split(/[/\\]/).pop() === name);
  const hasText = !text.split(/[\r\n]/).every(isName);
  if (!hasText || event.target !== message) {
    event.preventDefault(); // within the box the browser inserts the text, so that it can be undone
    if (hasText) message.setRangeText(text, message.selectionStart, message.selectionEnd, "end");
    fitMessage();
  }
  attach(files);
});

let dragDepth = 0; // enter and leave fire for every element that a drag crosses
for (const type of ["dragenter", "dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type === "dragenter") dragDepth += 1;
    if (type === "dragleave") dragDepth -= 1;
    if (type === "drop") {
      dragDepth = 0;
      attach(event.dataTransfer.files);
    }
    byId("drop-hint").hidden = dragDepth <= 0;
  });
}
