// A table that sorts by any column, and draws its rows a page at a time.

import { button, fill, h, light } from "./dom.js";
import { known, text } from "./format.js";

const PAGE_ROWS = 100;

/**
 * A column has a `title` and `value(row)`, and may have `show(value, row)`, `numeric`, and `bar` to draw its share
 * of the largest. With `select(row)` and `isLit(row, selection)` the rows take part in the app's selection.
 */
export function table(app, rows, columns, { sortBy, select, isLit } = {}) {
  const head = h("tr");
  const body = h("tbody");
  const more = h(".more");
  const element = h(".table", {}, h("table", {}, h("thead", {}, head), body), more);
  const largest = columns.map(
    (column) => column.bar && rows.reduce((most, row) => Math.max(most, column.value(row) ?? 0), 0),
  );
  let order = { column: columns.find((column) => column.title === sortBy), descending: true };
  let limit = PAGE_ROWS;
  let drawn = [];

  function cell(row, column, index) {
    const value = column.value(row);
    const content =
      known(value) || column.always ? (column.show ?? text)(value, row) : h("span.unknown", {}, "unknown");
    const share = largest[index] && known(value) ? value / largest[index] : undefined;
    return h(`td${column.numeric ? ".number" : ""}${known(share) ? ".barred" : ""}`, { "--share": share }, content);
  }

  function heading(column) {
    const isSorted = order.column === column;
    const onclick = () => {
      order = { column, descending: isSorted ? !order.descending : Boolean(column.numeric) };
      draw();
    };
    const properties = { "aria-sort": isSorted && (order.descending ? "descending" : "ascending") };
    return h(
      column.numeric ? "th.number" : "th",
      properties,
      column.title && h("button", { type: "button", onclick }, column.title),
    );
  }

  function draw() {
    drawn = sorted(rows, order)
      .slice(0, limit)
      .map((row) => {
        const properties = select && { "data-linked": true, onclick: () => app.select(select(row), element) };
        return [
          row,
          h(
            "tr",
            properties,
            columns.map((column, index) => cell(row, column, index)),
          ),
        ];
      });
    const showMore = () => {
      limit *= 4;
      draw();
    };
    fill(head, columns.map(heading));
    fill(
      body,
      drawn.map(([, line]) => line),
    );
    fill(more, rows.length > limit && button(`Show more of ${rows.length.toLocaleString("en")} rows`, showMore));
    highlight(app.selection);
  }

  function highlight(selection) {
    if (isLit) for (const [row, line] of drawn) light(line, isLit(row, selection));
  }

  if (isLit) app.onSelect(highlight);
  draw();
  return element;
}

/** Unknown figures come last, whichever way it is sorted. */
function sorted(rows, { column, descending }) {
  if (!column) return rows;
  return rows.toSorted((first, second) => {
    const [a, b] = [column.value(first), column.value(second)];
    if (!known(a) || !known(b)) return known(b) - known(a);
    const ascending = typeof a === "number" ? a - b : text(a).localeCompare(text(b), "en", { numeric: true });
    return descending ? -ascending : ascending;
  });
}

/** The column of one cell of each row. */
export function column(title, name, more = {}) {
  return { title, value: (row) => row[name], ...more };
}
