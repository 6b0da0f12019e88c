// A PDF's pages in the composer, to be chosen by their thumbnails or by their numbers.

import { element, labelled, whenSeen } from "./dom.js";

const ARROWS = { ArrowLeft: -1, ArrowRight: 1 };
const MOST_THUMBNAILS = 2000; // later pages are chosen by their numbers

export function pageChooser(pdf, onchange) {
  const field = Object.assign(element("input"), { placeholder: "1-3, 7", autocomplete: "off" });
  const length = Math.min(pdf.pageCount, MOST_THUMBNAILS);
  const boxes = Array.from({ length }, (_, index) => checkbox(index + 1));
  const strip = element("div.strip", ...boxes.map((box, index) => thumbnail(pdf, index + 1, box)));

  function choose(numbers) {
    pdf.chosen = numbers;
    const chosen = new Set(numbers);
    boxes.forEach((box, index) => (box.checked = chosen.has(index + 1)));
    onchange();
  }

  field.oninput = () => choose(numbersIn(field.value, pdf.pageCount));
  strip.onchange = ({ target }) => {
    const number = Number(target.value);
    const others = pdf.chosen.filter((each) => each !== number);
    choose(target.checked ? [...others, number].sort((a, b) => a - b) : others);
    field.value = ranges(pdf.chosen);
  };
  // The strip is one stop for Tab, however many pages it has.
  strip.onkeydown = ({ key, target }) => {
    const next = boxes[target.value - 1 + ARROWS[key]];
    if (!next) return;
    [target.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  };
  field.value = ranges(pdf.chosen);
  choose(pdf.chosen);
  return [element("label.field", "Pages", field), labelled(strip, "group", `Pages of ${pdf.name}`)];
}

export function passwordField(onenter) {
  const field = Object.assign(element("input"), { type: "password", autocomplete: "off" });
  field.onchange = () => onenter(field.value);
  field.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // or the message would be sent
    field.blur();
  };
  return element("label.field", "Password", field);
}

function checkbox(number) {
  const box = Object.assign(element("input"), { type: "checkbox", value: number });
  box.tabIndex = number === 1 ? 0 : -1;
  box.setAttribute("aria-label", `Page ${number}`);
  return box;
}

function thumbnail(pdf, number, box) {
  const node = element("label.sheet", box, element("small", `${number}`));
  whenSeen(node, async () => node.prepend((await pdf.thumbnail(number)) ?? ""));
  return node;
}

/** The pages that "1-3, 7, 9-" names, or none if it is of another form. */
function numbersIn(text, pageCount) {
  const numbers = new Set();
  for (const part of text.replace(/\s*[-–]\s*/g, "-").match(/[^\s,;]+/g) ?? []) {
    const [isRange, first, dash, last] = part.match(/^(\d*)(-?)(\d*)$/) ?? [];
    if (!isRange) return [];
    const end = Math.min(pageCount, dash ? last || pageCount : first);
    for (let number = Math.max(1, first); number <= end; number++) numbers.add(number);
  }
  return [...numbers].sort((a, b) => a - b);
}

function ranges(numbers) {
  const starts = numbers.filter((number, index) => numbers[index - 1] !== number - 1);
  const ends = numbers.filter((number, index) => numbers[index + 1] !== number + 1);
  return starts.map((start, i) => (start === ends[i] ? start : `${start}-${ends[i]}`)).join(", ");
}
