// A drawing from FxGraphDrawer (see drawing/layout.py) as SVG.

import { svg } from "./dom.js";
import { known } from "./format.js";

const ARROW = { length: 6, halfWidth: 3 };
// What a downloaded file needs of the style sheet.
const PAINT = [
  "fill",
  "stroke",
  "stroke-width",
  "stroke-dasharray",
  "font-family",
  "font-size",
  "font-weight",
  "text-anchor",
  "paint-order",
];

/** The scene's element, and its boxes, frames and edges, each with an `element`. A box has the `nodes` that it stands for. */
export function drawScene(drawing, nodes, { onBox, onFrame, onOpen }) {
  const boxes = drawing.boxes.map((box) => {
    const members = (box.members ?? []).flatMap(([first, last]) => nodes.slice(first, last + 1));
    return { ...box, nodes: members };
  });
  const frames = drawing.frames.map((frame) => ({ ...frame, nodes: [] }));
  for (const box of boxes) {
    box.element = drawBox(box, onBox, onOpen);
    for (let frame = frames[box.frame]; frame; frame = frames[frame.parent])
      box.nodes.forEach((n) => frame.nodes.push(n));
  }
  for (const frame of frames) drawFrame(frame, onFrame, onOpen);
  const edges = drawing.edges.map((edge) => ({ ...edge, element: drawEdge(edge.path) }));
  const layers = [frames, edges, boxes].map((items) => items.map((item) => item.element));
  const element = svg(
    "g",
    {},
    layers,
    frames.map((frame) => frame.label),
  );
  return { element, boxes, frames, edges };
}

function handlers(item, onSelect, onOpen) {
  const only = (action) => (event) => {
    event.stopPropagation();
    action(item);
  };
  return { onclick: only(onSelect), ondblclick: known(item.opens) && only(onOpen), only };
}

function drawBox(box, onSelect, onOpen) {
  const [x, y, width, height] = box.at;
  const folds = known(box.opens);
  const { only, ...events } = handlers(box, onSelect, onOpen);
  const radius = box.kind === "op" || folds ? 6 : Math.min(height / 2, 14);
  const stub = (count, from, to, words) =>
    count > 0 && svg("path.stub", { d: `M${width - 12} ${from}V${to}` }, svg("title", {}, `${count} more ${words}`));
  return svg(
    `g.box.is-${box.kind}`,
    { transform: `translate(${x} ${y})`, "data-name": box.name, "data-title": box.title, ...events },
    stub(box.far_inputs, 0, -11, "from far above"),
    stub(box.far_outputs, height, height + 11, "to far below"),
    box.kind === "repeat" &&
      [6, 3].map((shift) => svg("rect.stack", { x: shift, y: shift, width, height, rx: radius })),
    svg("rect.face", { width, height, rx: radius }),
    svg("text.title", { x: width / 2 - (folds ? 7 : 0), y: box.detail ? 16 : 18 }, box.title),
    box.detail && svg("text.detail", { x: width / 2, y: 30 }, box.detail),
    folds &&
      svg(
        "g.opener",
        { transform: `translate(${width - 12} 12)`, onclick: only(onOpen) },
        svg("title", {}, "Open"),
        svg("circle", { r: 7 }),
        svg("path", { d: "M-3.5 0H3.5M0 -3.5V3.5" }),
      ),
  );
}

function drawFrame(frame, onSelect, onOpen) {
  const [x, y, width, height] = frame.at;
  const { onclick, ondblclick } = handlers(frame, onSelect, onOpen);
  const properties = { "data-title": frame.title, onclick, ondblclick };
  frame.element = svg(`g.frame.is-${frame.kind}`, properties, svg("rect", { x, y, width, height, rx: 9 }));
  frame.label = svg("text.label", { x: x + 9, y: y + 15, onclick, ondblclick }, frame.title);
}

function drawEdge(path) {
  const [endX, endY, tipX, tipY] = path.slice(-4);
  const length = Math.hypot(tipX - endX, tipY - endY) || 1;
  const [along, across] = [ARROW.length / length, ARROW.halfWidth / length];
  const [baseX, baseY] = [tipX - (tipX - endX) * along, tipY - (tipY - endY) * along];
  const [sideX, sideY] = [(tipY - endY) * across, (endX - tipX) * across];
  return svg(
    "g.edge",
    {},
    svg("path", { d: `M${path.slice(0, 2).join(" ")}C${path.slice(2, -2).join(" ")}` }),
    svg("polygon", { points: [tipX, tipY, baseX + sideX, baseY + sideY, baseX - sideX, baseY - sideY].join(" ") }),
  );
}

/** The scene as a file of its own, in the colours that it has now. */
export function sceneFile(element, { width, height }, background) {
  const copy = element.cloneNode(true);
  const copies = copy.querySelectorAll("*");
  element.querySelectorAll("*").forEach((original, index) => {
    const style = getComputedStyle(original);
    for (const property of PAINT) copies[index].setAttribute(property, style.getPropertyValue(property));
  });
  const page = svg("rect", { x: -10, y: -10, width: width + 20, height: height + 20, fill: background });
  const viewBox = `-10 -10 ${width + 20} ${height + 20}`;
  return new XMLSerializer().serializeToString(
    svg("svg", { viewBox, width: width + 20, height: height + 20 }, page, copy),
  );
}
