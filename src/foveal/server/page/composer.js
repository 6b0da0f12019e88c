// The message being written: its text, and files that are picked, pasted or dropped.

import { Attachment, pickerFilter } from "./attachment.js";
import { chip } from "./chip.js";
import { byId, element } from "./dom.js";
import { announce, clearError, showError } from "./notices.js";

const [form, message, picker, list] = ["composer", "message", "picker", "attachments"].map(byId);
const hasKeyboard = matchMedia("(hover: hover)").matches;
let attachments = [];
let modalities;

export function accept(kinds) {
  modalities = ["image", "video"].filter((kind) => kinds.includes(kind));
  picker.accept = pickerFilter(modalities);
}

export const isEmpty = () => !message.value.trim() && !attachments.length;

export function takeDraft() {
  const draft = { text: message.value.trim(), attachments };
  setDraft("", []);
  return draft;
}

/** Whatever was written in the meantime stays, after it. */
export function restoreDraft(draft) {
  setDraft([draft.text, message.value].filter(Boolean).join("\n"), [...draft.attachments, ...attachments]);
}

export function setBusy(isBusy) {
  const [shown, hidden] = (isBusy ? ["stop", "send"] : ["send", "stop"]).map(byId);
  if (document.activeElement === hidden) focus();
  shown.hidden = false;
  hidden.hidden = true;
}

/** On a touch screen, focus would raise a keyboard over the answer. */
export function focus() {
  if (hasKeyboard) message.focus();
}

function setDraft(text, files) {
  message.value = text;
  attachments = files;
  list.replaceChildren(...files.map((attachment) => chip(attachment, removeButton(attachment))));
  fitText();
}

function fitText() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function removeButton(attachment) {
  const button = element("button.quiet", "×");
  button.type = "button";
  button.setAttribute("aria-label", `Remove ${attachment.name}`);
  button.onclick = () => {
    attachment.preview.release();
    setDraft(message.value, attachments.filter((other) => other !== attachment));
    focus();
  };
  return button;
}

function attach(files) {
  const [added, problems] = [[], []];
  for (const file of files) {
    try {
      added.push(new Attachment(file, modalities));
    } catch (error) {
      problems.push(error.message);
    }
  }
  setDraft(message.value, [...attachments, ...added]);
  if (added.length) announce(`Attached ${added.map(({ name }) => name).join(", ")}.`);
  if (problems.length) showError(problems.join("\n"));
  else clearError();
  focus();
}

accept(["image", "video"]); // until the server says which

message.oninput = fitText;
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
addEventListener("resize", fitText);

byId("attach").onclick = byId("choose").onclick = () => picker.click();
picker.onchange = () => {
  attach(picker.files);
  picker.value = ""; // or choosing the same file again would fire no event
};

addEventListener("paste", (event) => {
  if (!event.clipboardData.files.length) return;
  event.preventDefault();
  attach(event.clipboardData.files);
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
