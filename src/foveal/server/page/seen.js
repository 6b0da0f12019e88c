// Draws one entry of a reply's `media`: the tiles or frames that the model saw, and which were cached.

import { element, labelled, whenSeen } from "./dom.js";
import { clock, count, dimensions } from "./format.js";
import { shrunk } from "./preview.js";

export function seenFigure(report, item) {
  const units = report.boxes.map((box, index) => ({ box, cached: report.cached[index] }));
  const { drawing, contents } = (report.modality === "video" ? clip : image)(report, units, item);
  const tokens = report.spans.reduce((sum, [start, end]) => sum + end - start, 0);
  const [from, to] = [report.source_size, report.size].map(dimensions);
  const facts = [contents, from === to ? from : `${from} resized to ${to}`, count(tokens, "token")];
  const caption = element(
    "figcaption",
    element("span.name", item.name),
    element("span.facts", ...facts.map((fact) => element("span", fact))),
    legend(report),
    ...[...(item.notes ?? []), ...report.notes].map((note) => element("span.note", note)),
  );
  item.preview.still().then((still) => {
    if (!still) caption.append(element("span.note", "The model read it, but this browser has no preview."));
  });
  return element(`figure.seen.${report.modality}`, drawing, caption);
}

const isWhole = ({ box }) => box.join() === "0,0,1,1";

function image(report, units, item) {
  const tiles = units.filter((unit) => !isWhole(unit));
  const overview = tiles.length ? units.filter(isWhole) : [];
  const contents = tiles.length
    ? count(tiles.length, "tile") + (overview.length ? " and an overview" : "")
    : "Whole image";
  const still = () => item.preview.still();
  const main = picture(report, still, tiles.length ? tiles : units, tiles.length ? "Tiles" : contents);
  const drawing = element("div.drawing", element("div.main", main));
  if (overview.length) {
    const small = picture(report, still, overview, "Overview");
    drawing.append(element("div.overview", small, element("small", "Overview")));
  }
  return { drawing, contents };
}

/** A whole-picture unit covers one frame or a pair of them; any tiles of that frame follow it. */
function clip(report, units, item) {
  const groups = [];
  for (const unit of units) {
    if (isWhole(unit) || !groups.length) groups.push([]);
    groups.at(-1).push(unit);
  }
  const times = report.frame_times;
  const framesPerGroup = Math.ceil(times.length / groups.length);
  const frames = times.map((time, index) => {
    const group = groups[Math.floor(index / framesPerGroup)];
    const frame = picture(report, () => item.preview.still(time), group, `Frame at ${clock(time)}`);
    return element("div.frame", frame, element("small", clock(time)));
  });
  const drawing = labelled(element("div.drawing", ...frames), "group", `Frames of ${item.name}`);
  drawing.tabIndex = 0; // it scrolls when the frames are many
  const tiles = units.length - groups.length;
  const grouping = framesPerGroup === 2 ? ` in ${count(groups.length, "pair")}` : "";
  const tiling = tiles ? ` and ${count(tiles, "tile")}` : "";
  return { drawing, contents: count(times.length, "frame") + grouping + tiling };
}

function picture(report, still, units, name) {
  const cached = units.filter((unit) => unit.cached).length;
  const state = units.length > 1 ? `${cached} of ${units.length} cached` : cached ? "cached" : "encoded";
  const node = labelled(element("div.picture", ...units.map(outline)), "img", `${name}: ${state}`);
  node.style.setProperty("--shape", report.source_size[0] / report.source_size[1]);
  // A long clip has hundreds of frames, and each costs a seek.
  whenSeen(node, async () => {
    const source = await still();
    if (source) node.prepend(shrunk(source, source.width, source.height, Infinity));
  });
  return node;
}

function outline({ box: [left, top, right, bottom], cached }) {
  const node = element(cached ? "span.unit.cached" : "span.unit");
  node.style.inset = [top, 1 - right, 1 - bottom, left].map((edge) => `${edge * 100}%`).join(" ");
  node.title = cached ? "From the cache" : "Encoded for this answer";
  return node;
}

function legend({ num_encoded_units: encoded, num_cached_units: cached }) {
  return element(
    "span.legend",
    encoded && element("span", `${encoded} encoded`),
    cached && element("span.reused", `✓ ${cached} from the cache`),
  );
}
