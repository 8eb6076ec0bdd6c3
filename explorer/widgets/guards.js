// What one compilation assumes, grouped by where each value came from, the user's own first.

import { disclosure, empty, fill, h, menu, section } from "./dom.js";
import { counted, groupBy } from "./format.js";
import { placeLink } from "./links.js";
import { lineKey } from "./model.js";
import { column, table } from "./table.js";

const OPEN_UP_TO = 12;
const MOST_SOURCES = 200;

export async function guardsView(app) {
  const compilations = groupBy(await app.model.table("guards"), (row) => row.compilation);
  if (!compilations.size) return empty("No guard was recorded.");
  const list = h(".page.flush");
  let current = [...compilations.keys()].at(-1);
  const filter = h("input.search", {
    type: "search",
    placeholder: "Filter guards",
    "aria-label": "Filter guards",
    oninput: draw,
  });
  const options = [...compilations].map(([id, rows]) => [id, `Compilation ${id}: ${counted(rows.length, "guard")}`]);
  const choose = (id) => {
    current = id;
    draw();
  };

  function draw() {
    const query = filter.value.trim().toLowerCase();
    const rows = compilations.get(current).filter((row) => `${row.guard} ${row.source}`.toLowerCase().includes(query));
    const part = (title, own) => own.length > 0 && section(title, counted(own.length, "guard"), sources(app, own));
    const parts = [
      part(
        "Your inputs and code",
        rows.filter((row) => row.user !== false),
      ),
      part(
        "Libraries and global state",
        rows.filter((row) => row.user === false),
      ),
    ];
    fill(list, rows.length ? parts : empty("No guard matches."));
  }

  draw();
  return h(".page", {}, h(".heading", {}, menu("Compilation", options, current, choose), filter), list);
}

function sources(app, rows) {
  const groups = [...groupBy(rows, (row) => row.source ?? /^[^\s.[]*/.exec(row.guard)[0])];
  const columns = [
    column("guard", "guard", { show: (guard) => h("code", {}, guard) }),
    column("read at", "line", { show: (_, row) => placeLink(app, row), always: true }),
  ];
  const isLit = (row, selection) => selection.lines.has(lineKey(row.file, row.line));
  const group = ([source, own]) =>
    disclosure(
      [
        h("b", {}, h("code", {}, source)),
        h("code.grow.clipped.muted", {}, own[0].guard),
        h("span.muted", {}, counted(own.length, "guard")),
      ],
      () => table(app, own, columns, { isLit }),
      rows.length <= OPEN_UP_TO,
    );
  const left = groups.length - MOST_SOURCES;
  return [
    groups.slice(0, MOST_SOURCES).map(group),
    left > 0 && empty(`${counted(left, "more source")}: use the filter.`),
  ];
}
