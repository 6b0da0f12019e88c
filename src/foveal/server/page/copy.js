// A button that puts text on the clipboard.

import { button } from "./dom.js";
import { announce, showError } from "./notices.js";

const CONFIRMED_MS = 2000;

export function copyButton(name, text) {
  const node = button(name, copy, "button.quiet.copy");

  async function copy() {
    const isCopied = await write(text());
    if (!isCopied) return showError("The browser did not allow copying. Select the text instead.");
    announce("Copied.");
    node.textContent = "Copied";
    setTimeout(() => (node.textContent = name), CONFIRMED_MS);
  }

  return node;
}

async function write(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that another machine serves without TLS has no `navigator.clipboard`.
    document.oncopy = (event) => {
      event.preventDefault();
      event.clipboardData.setData("text/plain", text);
    };
    const isCopied = document.execCommand("copy");
    document.oncopy = null;
    return isCopied;
  }
}
