// The files of the message being written. One that cannot be sent stays, marked, until it is removed.

import { Attachment } from "./attachment.js";
import { chip, clearRefusal, updateChip } from "./chip.js";
import { pageChooser, passwordField } from "./chooser.js";
import { report } from "./connection.js";
import { button, byId } from "./dom.js";
import { mayHavePages } from "./files.js";
import { focusMessage } from "./message.js";
import { announce, clearErrorAbout } from "./notices.js";
import { PagedFile } from "./paged.js";

const list = byId("attachments");
const chips = new Map(); // by attachment

export const attachments = () => [...chips.keys()];

export function set(attachments) {
  chips.clear();
  list.replaceChildren();
  attachments.forEach(show);
}

export function attach(files) {
  const added = [...files].map((file) => new (mayHavePages(file) ? PagedFile : Attachment)(file));
  added.forEach(show);
  announce(added.map(({ name, problem }) => `${name}: ${problem ?? "Attached."}`).join(" "));
  list.lastElementChild?.scrollIntoView({ block: "nearest" });
  refresh().catch(report);
}

/** Opens the files whose pages are yet to be counted, and marks those that the server would refuse. */
export async function refresh() {
  attachments().forEach(updateChip);
  const unopened = attachments().filter((each) => each.pageCount === 0 && !each.problem);
  await Promise.all(unopened.map(open));
}

/** Throws unless every file can be sent, so that a question never leaves without one. */
export async function check() {
  await refresh();
  const faulty = attachments().find((attachment) => attachment.problem);
  if (!faulty) return;
  if (faulty.isLocked) askForPassword(faulty);
  const message = `${faulty.name} cannot be sent. ${faulty.problem}`;
  throw Object.assign(new Error(message), { about: [faulty] });
}

async function open(file) {
  const node = chips.get(file);
  await file.open();
  if (chips.get(file) !== node) return; // removed, or shown by another call
  announce(`${file.name}: ${file.problem ?? file.facts}`);
  if (file.isLocked && node.querySelector(".password")) return askForPassword(file);
  if (node.contains(document.activeElement)) focusMessage();
  show(file);
}

/** Whatever is typed next is a password, which must not land in the message. */
function askForPassword(file) {
  const field = chips.get(file).querySelector(".password");
  updateChip(file);
  field.focus();
  if (file.isLockedAgainst(field.value)) field.select();
}

function show(attachment) {
  const remove = button("×", () => discard(attachment), "button.quiet");
  remove.setAttribute("aria-label", `Remove ${attachment.name}`);
  const node = chip(attachment, remove);
  if (attachment instanceof PagedFile) addControls(node, attachment);
  if (chips.has(attachment)) chips.get(attachment).replaceWith(node);
  else list.append(node);
  chips.set(attachment, node);
}

function addControls(node, file) {
  const changed = () => {
    clearRefusal(file);
    clearErrorAbout(file);
  };
  const unlock = (password) => {
    if (file.pageCount) return; // taking the field away can count as leaving it
    file.unlockWith(password);
    changed();
    refresh().catch(report);
  };
  if (file.isLocked) node.append(passwordField(unlock));
  else if (file.pageCount > 1) node.append(...pageChooser(file, changed));
  else return;
  node.classList.add("wide");
}

function discard(attachment) {
  chips.get(attachment).remove();
  chips.delete(attachment);
  attachment.release();
  clearErrorAbout(attachment);
  focusMessage();
}
