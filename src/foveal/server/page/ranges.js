// Pages' numbers as people write them: "1-3, 7, 9-".

/** Throws unless every part names pages of the document. */
export function numbersIn(text, pageCount) {
  const numbers = new Set();
  for (const part of text.replace(/\s*[-–—−]\s*/g, "-").match(/[^\s,;]+/g) ?? []) {
    const [, start, dash, end] = part.match(/^(\d*)(-?)(\d*)$/) ?? [];
    if (!start && !end) throw new Error(`Cannot read “${part}”. Type numbers and ranges, as in 1-3, 7.`);
    const [first, last] = [start || 1, dash ? end || pageCount : start].map(Number);
    const absent = [first, last].find((number) => number < 1 || number > pageCount);
    if (absent !== undefined) throw new Error(`There is no page ${absent}. The pages are 1-${pageCount}.`);
    if (last < first) throw new Error(`“${part}” runs backwards. Type ${last}-${first}.`);
    for (let number = first; number <= last; number++) numbers.add(number);
  }
  return [...numbers].sort((a, b) => a - b);
}

/** `numbers` ascend. */
export function ranges(numbers) {
  const starts = numbers.filter((number, index) => numbers[index - 1] !== number - 1);
  const ends = numbers.filter((number, index) => numbers[index + 1] !== number + 1);
  return starts.map((start, i) => (start === ends[i] ? start : `${start}-${ends[i]}`)).join(", ");
}
