// The report's tables as they are, and the ways to take it away.

import { button, download, empty, h, load, menu } from "./dom.js";
import { text } from "./format.js";
import { column, table } from "./table.js";

const MOST_CHARACTERS = 200;

export async function tablesView(app) {
  const { model, store, state } = app;
  const name = state.table ?? "graphs";
  const options = Object.entries(model.counts).map(([each, count]) => [
    each,
    `${each} (${count.toLocaleString("en")})`,
  ]);
  const choose = (chosen) => {
    state.table = chosen;
    app.open("Tables");
  };
  const status = h(".answer");
  const save = (label, file, type, fetch, properties) =>
    button(label, () => load(status, async () => download(file, await fetch(), type)), properties);
  const whole = (label, kind, type) =>
    save(label, `report.${kind}`, type, () => store.request({ file: kind }), {
      disabled: !store.hasKernel,
      title: !store.hasKernel && "This needs a kernel.",
    });
  const rows = h(".rows");
  await load(rows, async () => rawTable(app, await model.table(name)));
  return h(
    ".page",
    {},
    h(
      ".heading",
      {},
      menu("Table", options, name, choose),
      save("Download CSV", `${name}.csv`, "text/csv", () => store.part("csv", name)),
      h("code.muted.grow", {}, `report.to_dataframe("${name}")`),
      whole("Report as JSON", "json", "application/json"),
      whole("Offline HTML", "html", "text/html"),
    ),
    status,
    rows,
  );
}

function rawTable(app, rows) {
  if (!rows.length) return empty("This table has no rows.");
  const show = (value) => {
    const shown = typeof value === "number" && !Number.isInteger(value) ? value.toPrecision(4) : text(value);
    return h("span.clipped.ops", { title: shown.slice(0, 10 * MOST_CHARACTERS) }, shown.slice(0, MOST_CHARACTERS));
  };
  const isNumeric = (name) => rows.some((row) => typeof row[name] === "number");
  const names = Object.keys(rows[0]).filter((name) => !["listings", "built"].includes(name));
  return table(
    app,
    rows,
    names.map((name) => column(name, name, { show, numeric: isNumeric(name) })),
  );
}
