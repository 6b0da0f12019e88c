// A file's pages in the composer, to be chosen by their thumbnails or by their numbers.

import { button, element, labelled, whenSeen } from "./dom.js";
import { numbersIn, ranges } from "./ranges.js";

const ARROWS = { ArrowLeft: -1, ArrowRight: 1 };
const MOST_THUMBNAILS = 2000; // later pages are chosen by their numbers

export function pageChooser(file, onchange) {
  const field = Object.assign(element("input"), { placeholder: "1-3, 7", autocomplete: "off" });
  const length = Math.min(file.pageCount, MOST_THUMBNAILS);
  const boxes = Array.from({ length }, (_, index) => checkbox(index + 1));
  const strip = element("div.strip", ...boxes.map((box, index) => thumbnail(file, index + 1, box)));

  function tick(numbers, mistyped = null) {
    [file.chosen, file.mistyped] = [numbers, mistyped];
    const chosen = new Set(numbers);
    boxes.forEach((box, index) => (box.checked = chosen.has(index + 1)));
    field.ariaInvalid = Boolean(mistyped);
  }

  function choose(numbers) {
    tick(numbers);
    field.value = ranges(numbers);
    onchange();
  }

  field.oninput = () => {
    try {
      tick(numbersIn(field.value, file.pageCount));
    } catch (error) {
      tick([], error.message);
    }
    onchange();
  };
  strip.onchange = ({ target }) => {
    const number = Number(target.value);
    const others = file.chosen.filter((each) => each !== number);
    choose(target.checked ? [...others, number].sort((a, b) => a - b) : others);
  };
  // The strip is one stop for Tab, however many pages it has.
  strip.onkeydown = ({ key, target }) => {
    const next = boxes[target.value - 1 + ARROWS[key]];
    if (!next) return;
    [target.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  };
  field.value = ranges(file.chosen);
  tick(file.chosen);
  const all = button("All", () => choose(numbersIn("1-", file.pageCount)));
  const controls = element("div.controls", element("label.field", "Pages", field), all, button("None", () => choose([])));
  return [controls, labelled(strip, "group", `Pages of ${file.name}`)];
}

/** Leaving the field enters a password too, so that Send can follow it. */
export function passwordField(onenter) {
  const field = Object.assign(element("input.password"), { type: "password", autocomplete: "off" });
  const enter = () => onenter(field.value);
  field.onchange = enter;
  field.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // or the message would be sent
    enter();
  };
  return element("div.controls", element("label.field", "Password", field), button("Unlock", enter));
}

function checkbox(number) {
  const box = Object.assign(element("input"), { type: "checkbox", value: number });
  box.tabIndex = number === 1 ? 0 : -1;
  box.setAttribute("aria-label", `Page ${number}`);
  return box;
}

function thumbnail(file, number, box) {
  const node = element("label.sheet", box, element("small", `${number}`));
  whenSeen(node, async () => node.prepend((await file.thumbnail(number)) ?? ""));
  return node;
}
