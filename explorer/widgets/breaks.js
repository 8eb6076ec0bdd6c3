// Where the graph breaks, how the program got there and what to do; and the code that ran uncompiled.

import { empty, h, prose, section } from "./dom.js";
import { snippet } from "./highlight.js";
import { placeLink } from "./links.js";
import { lineKey } from "./model.js";
import { column, table } from "./table.js";

export async function breaksView(app) {
  const { model } = app;
  const [breaks, uncompiled] = await Promise.all([model.table("breaks"), model.table("uncompiled")]);
  const columns = [
    column("function", "function"),
    column("reason", "reason", { show: prose }),
    column("line", "line", { show: (_, row) => placeLink(app, row), always: true }),
    column("calls", "calls", { numeric: true }),
  ];
  const dearestFirst = breaks.toSorted((a, b) => b.count - a.count);
  return h(
    ".page",
    {},
    section(
      "Graph breaks",
      null,
      breaks.length ? await Promise.all(dearestFirst.map((row) => card(app, row))) : empty("None."),
    ),
    section("Ran uncompiled", null, uncompiled.length ? table(app, uncompiled, columns) : empty("Nothing.")),
  );
}

async function card(app, row) {
  const { model } = app;
  const isThis = (finding) => finding.kind === "break" && finding.file === row.file && finding.line === row.line;
  const stack = row.stack?.length ? row.stack : [[row.file, row.line, row.function]];
  const element = h(
    "article.card",
    {},
    h(
      "header",
      {},
      row.kind && h("span.tag.alarming", {}, row.kind),
      h("b.grow", {}, prose(row.reason)),
      h("em", {}, model.findings.find(isThis)?.cost),
    ),
    h(
      "ol.stack",
      { "aria-label": "Call stack, innermost last" },
      await Promise.all(stack.map((place) => frame(app, place))),
    ),
    row.hint && h("p", {}, h("span", {}, prose(row.hint))),
  );
  app.onSelect(({ lines }) => element.classList.toggle("cx-lit", lines.has(lineKey(row.file, row.line))));
  return element;
}

async function frame(app, [file, line, name]) {
  const source = file && (await app.model.part("source", file).catch(() => null));
  const code = source?.split(/\r\n|\r|\n/)[line - 1]?.trim();
  return h(
    "li",
    {},
    h("span", {}, placeLink(app, { file, line })),
    h("span.muted", {}, name && `in ${name}`),
    h("span", {}, snippet(code)),
  );
}
