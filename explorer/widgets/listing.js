// One kernel's code: its source, and each form that the toolchain made of it. Comments link it to the user's lines.

import { button, download, empty, fill, h, icon, light, load, menu, scrollTo, segments } from "./dom.js";
import { counted, duration, known, size } from "./format.js";
import { codeLine, languageOf, tokenLines } from "./highlight.js";
import { kernelKey, launched, lineKey } from "./model.js";

// The browser takes a second over this many lines. The rest is in the download.
const MOST_LINES = 4000;
const PLACE = /([^\s:"'/\\(,]+):(\d+)/g;

export function listingView(app, candidates = () => app.model.kernels) {
  const { model } = app;
  const header = h("header");
  const code = h(".code");
  const pane = h(".pane.listing", {}, header, code);
  let shown = { lines: [] };

  async function show(kernel, wanted = app.state.listing) {
    const forms = formsOf(app, kernel);
    const form = forms.includes(wanted) ? wanted : forms[0];
    const current = (shown = { kernel, lines: [] });
    const choose = (chosen) => app.select(model.selectKernel(chosen), pane);
    const switchTo = (chosen) => show(kernel, (app.state.listing = chosen)).then(() => highlight(app.selection));
    const save = () =>
      current.text && download(`${kernel.name}.${suffix(form, current.text)}`, current.text, "text/plain");
    const options = [...new Set([...candidates(), kernel])].map((each) => [each, title(model, each)]);
    pane.style.setProperty("--hue", model.hues.get(kernel.name));
    fill(
      header,
      h("h3", {}, h("i.swatch"), "Kernel"),
      menu("Kernel", options, kernel, choose),
      h("span.muted.grow", {}, facts(kernel)),
      forms.length > 1 &&
        segments(
          "Form",
          forms.map((each) => [each, each]),
          form,
          switchTo,
        ),
      button(icon("M6 1V8M3 5L6 8L9 5M1 11H11"), save, {
        title: "Download this code",
        "aria-label": "Download this code",
      }),
    );
    await load(code, async () => {
      if (!form) return empty("This kernel's code is unknown.");
      current.text = await textOf(app, kernel, form);
      current.lines = linkedLines(app, pane, kernel, current.text, form);
      return codeBlock(
        current.lines.map(({ element }) => element),
        current.text,
      );
    });
    code.scrollTop = 0;
    // Past the imports and helpers, to the kernel's own heading.
    const heading = form === "source" && current.lines.find(({ key }) => key)?.element;
    if (heading) code.scrollTop = heading.getBoundingClientRect().top - code.getBoundingClientRect().top - 4;
  }

  function highlight({ lines, focus }) {
    // When the whole kernel is chosen, lighting every line of it would say nothing.
    const isNarrow =
      focus.node || focus.kernel !== shown.kernel || shown.lines.some(({ key }) => key && !lines.has(key));
    const lit = shown.lines.filter(({ element, key }) => light(element, isNarrow && lines.has(key)));
    return (lit.find(({ isCode }) => isCode) ?? lit[0])?.element;
  }

  app.onSelect(async (selection, source) => {
    const { focus, kernels } = selection;
    const isLit = shown.kernel && kernels.has(kernelKey(shown.kernel.graph, shown.kernel.name));
    const staysOnView = (source === pane && focus.line && focus.inListing) || (isLit && focus.node);
    const next = staysOnView ? shown.kernel : (focus.kernel ?? shown.kernel ?? dearest(candidates()));
    if (next && next !== shown.kernel) await show(next);
    const first = highlight(app.selection);
    if (source !== pane) scrollTo(code, first);
  });
  fill(header, h("h3", {}, "Kernel"));
  fill(
    code,
    empty(
      model.counts.kernels && !model.kernels.length
        ? "The generated code was too large to save here. Run the cell again to see it."
        : "No generated kernel.",
    ),
  );
  return pane;
}

export function codeBlock(elements, text) {
  const left = text.trimEnd().split("\n").length - elements.length;
  return h(".lines", {}, elements, left > 0 && empty(`${counted(left, "more line")} in the download.`));
}

function dearest(kernels) {
  const column = kernels.some((kernel) => known(kernel.seconds)) ? "seconds" : "bytes";
  return kernels.toSorted((a, b) => launched(b, column) - launched(a, column))[0];
}

function title(model, kernel) {
  const several = model.targetsOf.get(kernelKey(kernel.graph, kernel.name)).length > 1;
  return several ? `${kernel.name} (${kernel.target})` : kernel.name;
}

function facts(kernel) {
  const figures = [
    known(kernel.seconds) && duration(kernel.seconds),
    known(kernel.bytes) && size(kernel.bytes),
    kernel.launches > 1 && `×${kernel.launches}`,
  ];
  return figures.filter(Boolean).join(" · ");
}

function suffix(form, text) {
  if (form === "source") return languageOf(text) === "python" ? "py" : "cpp";
  return form === "assembly" ? "s" : form;
}

/** A C++ kernel's assembly takes a build of its own, so the session makes it on demand. */
function formsOf(app, kernel) {
  const onDemand = kernel.target === "cpu" && !app.whyNotLive && !kernel.listings.includes("assembly");
  return onDemand ? [...kernel.listings, "assembly"] : kernel.listings;
}

async function textOf(app, kernel, form) {
  if (kernel.listings.includes(form)) return app.model.part("listing", app.model.kernels.indexOf(kernel), form);
  kernel.built ??= await app.act("assembly", { name: kernel.name, target: kernel.target, graph: kernel.graph });
  return kernel.built.asm;
}

/**
 * A comment that names a line of the user's holds for the code after it, up to the next such comment or a gap.
 * In source, one at the end of a line holds for that line only, and so does one in the heading.
 */
function placesOf(lines, files, isSource) {
  let running;
  let isHeading = isSource;
  return lines.map((tokens) => {
    const textOfKind = (isComment) =>
      tokens.filter(([, kind]) => (kind === "comment") === isComment).map(([text]) => text);
    const code = textOfKind(false).join("").trim();
    const named = [...textOfKind(true).join(" ").matchAll(PLACE)].find(([, name]) => files.has(name));
    const own = named && [files.get(named[1]), Number(named[2])];
    isHeading &&= !code;
    if (own) running = isHeading || (isSource && code) ? undefined : own;
    else if (isSource && (code === "}" || !tokens.length)) running = undefined;
    return own ?? running;
  });
}

function linkedLines(app, pane, kernel, text, form) {
  const { model } = app;
  const files = new Map();
  for (const file of [...model.labels.keys(), ...(kernel.lines ?? []).map(([file]) => file)]) {
    files.set(file.split(/[/\\]/).at(-1), file).set(model.place(file), file);
  }
  const lines = tokenLines(text, form === "source" ? languageOf(text) : "assembly").slice(0, MOST_LINES);
  const places = placesOf(lines, files, form === "source");
  // A cell's file name is a number that the user has never seen.
  const relabel = (whole, name, line) => (files.has(name) ? model.place(files.get(name), line) : whole);
  return lines.map((tokens, index) => {
    const place = places[index];
    const select = () => {
      const selection = model.selectLine(...place, kernel.graph);
      selection.focus.inListing = true;
      if (getSelection().isCollapsed) app.select(selection, pane);
    };
    const shown = tokens.map(([piece, kind]) => [kind === "comment" ? piece.replace(PLACE, relabel) : piece, kind]);
    const element = codeLine(index + 1, shown, { "data-linked": Boolean(place), onclick: place && select });
    return { element, key: place && lineKey(...place), isCode: tokens.some(([, kind]) => kind !== "comment") };
  });
}
