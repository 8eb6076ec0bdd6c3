// Small things that select what they name: a line, a kernel, a node.

import { h } from "./dom.js";
import { opLabel } from "./format.js";

function link(selector, properties, label, onclick) {
  const click = (event) => {
    event.stopPropagation();
    event.preventDefault();
    onclick();
  };
  return h(`button.${selector}`, { type: "button", ...properties, onclick: click }, label);
}

/** Opens the line in the Explore tab, and with the extension in its cell too. */
export function placeLink(app, { file, line, graph }) {
  if (!file) return null;
  return link("link.place", {}, app.model.place(file, line), () => {
    const selection = app.model.selectLine(file, line, graph ?? app.state.picture.graph);
    app.jump(file, line, true);
    if (app.state.tab === "Explore") app.select(selection);
    else app.open("Explore", selection);
  });
}

export function kernelChip(app, graph, name) {
  const kernel = app.model.kernel(graph, name);
  const select = () => kernel && app.select(app.model.selectKernel(kernel));
  return link("chip", { "--hue": app.model.hues.get(name), title: name }, name, select);
}

/** A node by its op, which opens the graph on it. */
export function nodeLink(app, graph, name, stage) {
  const { model } = app;
  const node = stage ? model.nodesOf(graph, stage).find((each) => each.node === name) : model.node(graph, name);
  if (!node) return h("code", {}, name);
  return link("link", { title: `${opLabel(node.op)}, ${node.module || "top level"}` }, name, () => {
    const selection = model.selectNodes([node], { node, reveal: true });
    if (app.state.tab === "Explore") app.select(selection);
    else app.open("Explore", selection);
  });
}
