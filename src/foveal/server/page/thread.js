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

export function removeLast() {
  turns.pop().node.remove();
}

export const attachments = () => turns.flatMap((turn) => turn.draft.attachments);

export function clear() {
  for (const attachment of attachments()) attachment.preview.release();
  turns.length = 0;
  thread.replaceChildren();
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
