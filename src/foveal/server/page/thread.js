// The list of turns. It follows a growing answer, unless the reader has scrolled up.

import { byId } from "./dom.js";

const [scroller, thread, undo] = ["scroller", "thread", "undo"].map(byId);
let follows = true;
let lastTop = 0;
let cleared = []; // the last conversation, which can be restored until the new one has an answer

export const turns = [];

export const isEmpty = () => !turns.length && !cleared.length;

export function add(turn) {
  turns.push(turn);
  thread.append(turn.node);
  follows = true;
}

export function remove(turn) {
  turns.splice(turns.indexOf(turn), 1);
  turn.node.remove();
  lastTop = 0; // the view moves up, but not by the reader's wish
}

export function clear(kept) {
  const old = turns.filter((each) => each !== kept);
  if (!old.length) return;
  forgetCleared();
  (cleared = old).forEach(remove);
  undo.hidden = false;
}

export function restore() {
  const all = [...cleared.splice(0), ...turns.splice(0)];
  all.forEach(add);
  undo.hidden = true;
}

export function forgetCleared() {
  for (const attachment of cleared.splice(0).flatMap((turn) => turn.draft.attachments)) attachment.release();
  undo.hidden = true;
}

// What the reader unfolds or enlarges must stay in view.
thread.addEventListener("click", ({ target }) => {
  if (target.closest("summary, .spread")) follows = false;
});

scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  // The text may have grown since our own scroll, so only a move upward counts as leaving the end.
  follows = scrollHeight - scrollTop - clientHeight < 8 || (follows && scrollTop >= lastTop);
  lastTop = scrollTop;
};

const observer = new ResizeObserver(() => {
  if (follows) scroller.scrollTop = scroller.scrollHeight;
});
observer.observe(thread);
observer.observe(scroller);
