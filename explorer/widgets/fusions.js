// What fused and what it saved, what did not and why, and the questions that a live session answers.

import { button, disclosure, empty, fill, h, section, tiles } from "./dom.js";
import { counted, duration, groupBy, known, opLabel, size, total } from "./format.js";
import { codeLine, languageOf, tokenLines } from "./highlight.js";
import { kernelChip, nodeLink, placeLink } from "./links.js";
import { kernelKey } from "./model.js";
import { column, table } from "./table.js";

export async function fusionsView(app) {
  const { model } = app;
  const { graph } = app.state.picture;
  const rows = (await model.table("fusions")).filter((row) => row.graph === graph);
  const fused = rows.filter((row) => row.fused);
  const refused = rows.filter((row) => !row.fused);
  const answer = h(".answer");
  return h(
    ".page",
    {},
    tiles([
      [fused.length, "fused"],
      [fused.length ? size(total(fused.map((row) => row.bytes_saved))) : size(0), "kept out of memory"],
      [refused.length, "not fused"],
    ]),
    h(".asking", {}, question(app, graph, answer), answer),
    section("Not fused", "by rule", refused.length ? refusals(app, refused, answer) : empty("Nothing was refused.")),
    section("Fused", "by kernel", fused.length ? groups(app, fused, answer) : empty("Nothing was fused.")),
  );
}

function question(app, graph, answer) {
  const { model } = app;
  const nodes = model.nodesOf(graph, "scheduled").filter((node) => node.op !== "input" && node.op !== "output");
  const list = `cx-nodes-${Math.random().toString(36).slice(2)}`;
  const describe = (node) => [node.module, node.file && model.place(node.file, node.line)].filter(Boolean).join(", ");
  const options = h(
    "datalist",
    { id: list },
    nodes.map((node) => h("option", { value: node.node }, describe(node))),
  );
  const [first, second] = ["First node", "Second node"].map((label) =>
    h("input.search", {
      list,
      placeholder: label.toLowerCase(),
      "aria-label": label,
      disabled: Boolean(app.whyNotLive),
    }),
  );
  app.onSelect((selection) => {
    const chosen = selection.nodes.size ? nodes.filter((node) => selection.nodes.has(node)) : [];
    if (chosen.length) [first.value, second.value] = [chosen[0].node, chosen.length > 1 ? chosen.at(-1).node : ""];
  });
  const pair = () => [first.value.trim(), second.value.trim()];
  const ask = async () => {
    const [a, b] = pair();
    if (!a || !b) throw new Error("Name two nodes first. Each box suggests names as you type.");
    const { fused, rule, reason } = await app.act("why_not_fused", { a, b, graph });
    return h("p.verdict", {}, h(fused ? "span.tag.good" : "span.tag.alarming", {}, fused ? "fused" : rule), reason);
  };
  return h(
    ".question",
    {},
    [first, "and", second, options],
    app.liveButton("Why not fused?", "Ask the scheduler about these two nodes", answer, ask),
    app.liveButton("What if fused?", "Force them into one kernel, and time it", answer, () =>
      whatIf(app, answer, graph, { fuse: pair() }),
    ),
    app.whyNotLive && h("span.muted", {}, app.whyNotLive),
  );
}

async function whatIf(app, answer, graph, change) {
  const { kernels, seconds, seconds_before: before } = await app.act("what_if", { ...change, graph });
  const isNew = (kernel) => !app.model.kernel(graph, kernel.name);
  const changed = kernels.some(isNew) ? kernels.filter(isNew) : kernels;
  const verdict =
    known(seconds) &&
    known(before) &&
    h(seconds < before ? "span.tag.good" : "span.tag.alarming", {}, `${(before / seconds).toFixed(2)}× as fast`);
  const code = ({ source }) =>
    h(
      ".code",
      {},
      h(
        ".lines",
        {},
        tokenLines(source, languageOf(source)).map((tokens, at) => codeLine(at + 1, tokens)),
      ),
    );
  const listing = (kernel) =>
    disclosure(
      [h("b", {}, kernel.name), h("span.muted", {}, (kernel.ops ?? []).map(opLabel).join(", "))],
      () => code(kernel),
      changed.length <= 2,
    );
  return [
    h(
      "p.verdict",
      {},
      verdict,
      h(
        "span.grow",
        {},
        `The graph would take ${duration(seconds)}, against ${duration(before)} now. Your compiled code is unchanged.`,
      ),
      button("×", () => fill(answer), { "aria-label": "Close" }),
    ),
    changed.filter((kernel) => kernel.source).map(listing),
  ];
}

function decisions(app, rows, figure, action) {
  const { model } = app;
  const ends = (row) => [model.node(row.graph, row.producer), model.node(row.graph, row.consumer)];
  const pair = (_, row) =>
    h("span.pair", {}, nodeLink(app, row.graph, row.producer), "→", nodeLink(app, row.graph, row.consumer));
  const columns = [
    column("nodes", "producer", { show: pair }),
    column("reason", "reason"),
    column("line", "line", { show: (_, row) => placeLink(app, row), always: true }),
    { ...figure, show: size, numeric: true, bar: true },
    { title: "", value: () => "", show: (_, row) => action(row) },
  ];
  return table(app, rows, columns, {
    sortBy: figure.title,
    select: (row) => model.selectNamed(row.graph, [row.producer, row.consumer]),
    isLit: (row, selection) => isChosen(ends(row), selection),
  });
}

/** One chosen node lights all of its decisions; more light only those among themselves. */
function isChosen(ends, { nodes, focus }) {
  const chosen = [...nodes].filter((node) => node.stage === "scheduled").length;
  return focus.node && chosen === 1 ? ends.some((node) => nodes.has(node)) : ends.every((node) => nodes.has(node));
}

function refusals(app, rows, answer) {
  const isAvoidable = (same) => same.some((row) => row.hint);
  const rules = [...groupBy(rows, (row) => row.rule)].sort(
    ([, a], [, b]) => isAvoidable(b) - isAvoidable(a) || b.length - a.length,
  );
  const force = (row) =>
    row.legal !== false &&
    app.liveButton("Force", "Fuse them if that is legal, and time it", answer, () =>
      whatIf(app, answer, row.graph, { fuse: [row.producer, row.consumer] }),
    );
  return rules.map(([rule, same]) => {
    const lost = total(same.map((row) => row.bytes_lost));
    const summary = [
      h(isAvoidable(same) ? "span.tag.alarming" : "span.tag", {}, rule ?? "unknown"),
      h("span.grow.clipped", {}, same.find((row) => row.hint)?.hint ?? same[0].reason),
      h("span.muted", {}, counted(same.length, "pair"), known(lost) && `, ${size(lost)}`),
    ];
    return disclosure(
      summary,
      () => decisions(app, same, column("bytes lost", "bytes_lost"), force),
      isAvoidable(same) || rules.length === 1,
    );
  });
}

function groups(app, rows, answer) {
  const { model } = app;
  const kernelOf = (row) => model.node(row.graph, row.consumer)?.kernel ?? model.node(row.graph, row.producer)?.kernel;
  const saved = (same) => total(same.map((row) => row.bytes_saved));
  const kernels = [...groupBy(rows, kernelOf)].sort(([, a], [, b]) => saved(b) - saved(a));
  const split = (row) =>
    app.liveButton("Split", "Run them as two kernels, and time it", answer, () =>
      whatIf(app, answer, row.graph, { split: [row.producer, row.consumer] }),
    );
  return kernels.map(([name, same]) => {
    const [{ graph }] = same;
    const key = kernelKey(graph, name);
    const summary = [
      name ? kernelChip(app, graph, name) : h("span.tag", {}, "in a library call"),
      h("span.grow.clipped", {}, (model.kernel(graph, name)?.ops ?? []).map(opLabel).join(" · ")),
      h("span.muted", {}, `${counted(same.length, "fusion")}, ${size(saved(same))} saved`),
    ];
    const open = kernels.length === 1 || app.selection.kernels.has(key);
    const element = disclosure(summary, () => decisions(app, same, column("bytes saved", "bytes_saved"), split), open);
    app.onSelect((selection) => element.classList.toggle("cx-lit", selection.kernels.has(key)));
    return element;
  });
}
