// Where one graph's time goes, as a bar of its kernels. Until they are timed it shows the bytes that they move.

import { fill, h, light } from "./dom.js";
import { duration, groupBy, known, opLabel, percent, size, total } from "./format.js";
import { kernelKey, launched } from "./model.js";

export function timebarView(app) {
  const { model } = app;
  const bar = h(".timebar");
  let graph;
  let slices = [];

  function draw() {
    graph = app.state.picture.graph;
    const kernels = [...model.targetsOf.values()].map((rows) => rows.find((row) => row.seconds) ?? rows[0]);
    const own = kernels.filter((kernel) => kernel.graph === graph);
    const calls = model.libraryCalls.filter((call) => call.graph === graph && known(call.seconds));
    const isTimed = calls.length > 0 || own.some((kernel) => known(kernel.seconds));
    const [column, show] = isTimed ? ["seconds", duration] : ["bytes", size];
    slices = [
      ...own.map((kernel) => kernelSlice(model, kernel, column)),
      ...[...groupBy(calls, (call) => opLabel(call.op))].map(([op, same]) => librarySlice(model, op, same)),
    ].filter((slice) => slice.figure > 0);
    const whole = total(slices.map((slice) => slice.figure));
    for (const slice of slices) {
      const title = `${slice.name}: ${show(slice.figure)}, ${percent(slice.figure / whole)}`;
      const onclick = () => app.select(slice.select(), bar);
      const properties = { type: "button", title, onclick, "--share": slice.figure / whole, "--hue": slice.hue };
      slice.element = h(
        known(slice.hue) ? "button.slice.tinted" : "button.slice",
        properties,
        h("span", {}, slice.name),
      );
    }
    const label = h("span.muted", {}, isTimed ? "Time " : "Bytes moved ", h("b", {}, show(whole)));
    fill(
      bar,
      slices.length > 0 && [
        label,
        h(
          ".slices",
          {},
          slices.map((slice) => slice.element),
        ),
      ],
    );
  }

  app.onSelect((selection) => {
    if (graph !== app.state.picture.graph) draw();
    for (const slice of slices) light(slice.element, slice.isIn(selection));
  });
  return bar;
}

function kernelSlice(model, kernel, column) {
  return {
    name: kernel.name,
    figure: launched(kernel, column),
    hue: model.hues.get(kernel.name),
    select: () => model.selectKernel(kernel),
    isIn: (selection) => selection.kernels.has(kernelKey(kernel.graph, kernel.name)),
  };
}

function librarySlice(model, op, calls) {
  const nodes = calls.map((call) => model.node(call.graph, call.node)).filter(Boolean);
  return {
    name: `${op} (library)`,
    figure: total(calls.map((call) => call.seconds)),
    select: () => model.selectNodes(nodes, {}),
    isIn: (selection) => nodes.some((node) => selection.nodes.has(node)),
  };
}
