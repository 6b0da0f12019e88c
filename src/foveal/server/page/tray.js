// The files of the message being written. One that cannot be sent stays, marked, until it is removed.

import { Attachment } from "./attachment.js";
import { chip, updateChip } from "./chip.js";
import { pageChooser, passwordField } from "./chooser.js";
import { report } from "./connection.js";
import { button, byId } from "./dom.js";
import { kindOf } from "./files.js";
import { focusMessage } from "./message.js";
import { announce, clearErrorAbout } from "./notices.js";
import { Pdf } from "./pdf.js";

const list = byId("attachments");
const chips = new Map(); // by attachment

export const attachments = () => [...chips.keys()];

export function set(attachments) {
  chips.clear();
  list.replaceChildren();
  attachments.forEach(show);
}

export function attach(files) {
  const added = [...files].map((file) => (kindOf(file) === "pdf" ? new Pdf(file) : new Attachment(file)));
  added.forEach(show);
  announce(added.map(({ name, problem }) => `${name}: ${problem ?? "Attached."}`).join(" "));
  list.lastElementChild?.scrollIntoView({ block: "nearest" });
  refresh().catch(report);
}

/** Opens the PDFs that still wait for the server, and marks the files that it would refuse. */
export async function refresh() {
  for (const [attachment, node] of chips) updateChip(node, attachment);
  const unopened = attachments().filter((each) => each instanceof Pdf && !each.pageCount && !each.problem);
  await Promise.all(unopened.map(open));
}

/** Throws unless every file can be sent, so that a question never leaves without one. */
export async function check() {
  await refresh();
  const faulty = attachments().find((attachment) => attachment.problem);
  if (!faulty) return;
  const message = `${faulty.name} cannot be sent. ${faulty.problem}`;
  throw Object.assign(new Error(message), { about: [faulty] });
}

async function open(pdf) {
  const node = chips.get(pdf);
  await pdf.open();
  if (chips.get(pdf) !== node) return; // removed, or shown by another call
  show(pdf);
  announce(`${pdf.name}: ${pdf.problem ?? pdf.facts}`);
}

function show(attachment) {
  const remove = button("×", () => discard(attachment), "button.quiet");
  remove.setAttribute("aria-label", `Remove ${attachment.name}`);
  const node = chip(attachment, remove);
  if (attachment instanceof Pdf) addControls(node, attachment);
  if (chips.has(attachment)) chips.get(attachment).replaceWith(node);
  else list.append(node);
  chips.set(attachment, node);
}

function addControls(node, pdf) {
  const changed = () => {
    updateChip(node, pdf);
    clearErrorAbout(pdf);
  };
  const unlock = (password) => {
    pdf.unlockWith(password);
    changed();
    focusMessage();
    refresh().catch(report);
  };
  if (pdf.isLocked) node.append(passwordField(unlock));
  else if (pdf.pageCount > 1) node.append(...pageChooser(pdf, changed));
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
