// The list of turns. It follows a growing answer, unless the reader has scrolled up.

import { byId } from "./dom.js";

const [scroller, thread] = ["scroller", "thread"].map(byId);
let follows = true;
let lastTop = 0;

export const turns = [];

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
  for (const turn of turns.filter((each) => each !== kept)) {
    remove(turn);
    for (const attachment of turn.draft.attachments) attachment.release();
  }
}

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
