// The user's code, each line tinted with the kernel that runs it.

import { empty, fill, h, light, load, menu, scrollTo } from "./dom.js";
import { counted, duration, groupBy, known, total } from "./format.js";
import { codeLine, tokenLines } from "./highlight.js";
import { lineKey } from "./model.js";

// A longer file shows only the lines that were compiled, with this much around them.
const WHOLE_FILE_LINES = 60;
const CONTEXT_LINES = 2;

export async function sourceView(app) {
  const { model } = app;
  const files = (await model.table("sources")).map((row) => row.file);
  const header = h("header");
  const code = h(".code");
  const pane = h(".pane.source", {}, header, code);
  let shown = { file: undefined, lines: new Map() };
  let isNew = true;

  async function show(file, wanted) {
    const options = [...new Set([...model.files, file].filter(Boolean))].map((each) => [each, model.place(each)]);
    const choose = (chosen) => show(chosen).then(() => highlight(app.selection));
    fill(header, h("h3", {}, "Source"), options.length > 0 && menu("File", options, file, choose));
    shown = { file, lines: new Map() };
    const { lines } = shown;
    await load(code, async () => {
      const text = file && (await model.part("source", file));
      return text ? listing(app, pane, file, text, lines, wanted) : empty("The source of this code was not recorded.");
    });
    code.scrollTop = 0;
  }

  function highlight(selection) {
    return [...shown.lines].filter(([line, element]) => light(element, selection.lines.has(lineKey(shown.file, line))));
  }

  app.onSelect(async (selection, source) => {
    const { file, line } = selection.focus;
    if (files.includes(file) && (file !== shown.file || !shown.lines.has(line))) await show(file, line);
    const lit = highlight(app.selection);
    if (source !== pane) scrollTo(code, (file === shown.file && shown.lines.get(line)) || lit[0]?.[1]);
    if (isNew && !lit.length) scrollTo(code, code.querySelector("[data-linked]"));
    isNew = false;
  });
  await show(firstFile(model));
  return pane;
}

/** Of the files with compiled lines: that of the top finding, a cell of the notebook, or the one with most heavy lines. */
function firstFile(model) {
  const nodes = groupBy(model.nodes, (node) => node.file);
  const heavy = model.nodes.reduce((most, node) => Math.max(most, node.kernel ? model.bytes(node) : 0), 0) / 20;
  const isHeavy = (node) => (model.bytes(node) ?? Infinity) >= heavy;
  const work = (file) => new Set((nodes.get(file) ?? []).filter(isHeavy).map((node) => node.line)).size;
  const isCell = (file) => /^(In\[|cell$)/.test(model.place(file));
  const cells = model.files.filter((file) => isCell(file) && nodes.has(file));
  const busiest = (cells.length ? cells : model.files).toSorted((a, b) => work(b) - work(a))[0];
  return model.findings.map((finding) => finding.file).find((file) => nodes.has(file)) ?? busiest;
}

function listing(app, pane, file, text, elements, wanted) {
  const { model } = app;
  const tokens = tokenLines(text, "python");
  const findings = groupBy(
    model.findings.filter((finding) => finding.file === file),
    (finding) => finding.line,
  );
  const matters = (line) => line === wanted || findings.has(line) || model.byLine.has(lineKey(file, line));
  const nearby = Array.from({ length: 2 * CONTEXT_LINES + 1 }, (_, index) => index - CONTEXT_LINES);
  const isShown = (line) => tokens.length <= WHOLE_FILE_LINES || nearby.some((offset) => matters(line + offset));

  function lineElement(line) {
    const nodes = nodesAt(app, file, line);
    const hue = nodes.map((node) => model.hue(node)).findLast(known);
    const seconds = total(nodes.map((node) => model.seconds(node)));
    const problems = findings.get(line);
    const select = () => {
      if (!getSelection().isCollapsed) return;
      app.select(model.selectLine(file, line, app.state.picture.graph), pane);
      app.jump(file, line, false);
    };
    const element = codeLine(
      line,
      tokens[line - 1],
      { "--hue": hue, "data-line": line, "data-linked": matters(line), onclick: matters(line) && select },
      problems && h("span.tag.alarming", { title: problems.map(({ title }) => title).join("\n") }, problems[0].kind),
      known(seconds) && h("span.tag", {}, duration(seconds)),
    );
    element.classList.toggle("cx-tinted", known(hue));
    elements.set(line, element);
    return element;
  }

  function gap(lines) {
    if (lines.length <= 2) return lines.map(lineElement);
    const open = () => element.replaceWith(fill(h("div"), lines.map(lineElement)));
    const element = h("button.gap", { type: "button", onclick: open }, `⋯ ${counted(lines.length, "line")}`);
    return element;
  }

  const children = [];
  let hidden = [];
  for (let line = 1; line <= tokens.length; line++) {
    if (isShown(line)) {
      children.push(gap(hidden), lineElement(line));
      hidden = [];
    } else hidden.push(line);
  }
  return h(".lines", {}, children, gap(hidden));
}

/** A line's nodes at the last stage of one graph: the one on view, if the line is in it. */
function nodesAt({ model, state }, file, line) {
  const all = model.byLine.get(lineKey(file, line)) ?? [];
  const graph = all.some((node) => node.graph === state.picture.graph) ? state.picture.graph : all.at(-1)?.graph;
  return all.filter((node) => node.graph === graph && node.stage === model.stages.get(graph).at(-1));
}
