// Building elements. Text only ever enters the page as text nodes and attribute values, never as markup.

const SVG = "http://www.w3.org/2000/svg";

function build(element, classes, properties, children) {
  if (classes.length) element.setAttribute("class", classes.map((name) => `cx-${name}`).join(" "));
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

/** `h("td.number", { title }, "3")` is a `td` of class `cx-number`. Empty children are skipped. */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag || "div"), classes, properties, children);
}

export function svg(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS(SVG, tag), classes, properties, children);
}

export function fill(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child || child === 0) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

export function light(element, isLit) {
  element.classList.toggle("cx-lit", Boolean(isLit));
  return Boolean(isLit);
}

export function button(label, onclick, properties = {}) {
  return h("button.button", { type: "button", onclick, ...properties }, label);
}

export function icon(path) {
  return svg("svg.icon", { viewBox: "0 0 12 12" }, svg("path", { d: path }));
}

/** A drop-down list of [value, label] pairs. */
export function menu(label, options, current, onchange) {
  const element = h(
    "select.menu",
    { "aria-label": label, title: label, onchange: () => onchange(options[element.selectedIndex][0]) },
    options.map(([value, text]) => h("option", { selected: value === current }, text)),
  );
  return element;
}

/** A row of buttons of which one is pressed. */
export function segments(label, options, current, onchange) {
  const segment = ([value, text]) =>
    h("button", { type: "button", "aria-pressed": String(value === current), onclick: () => onchange(value) }, text);
  return h(".segments", { role: "group", "aria-label": label }, options.map(segment));
}

/** A sentence of the compiler's, with what it put in backticks as code. */
export function prose(sentence) {
  return String(sentence ?? "")
    .split(/`([^`]+)`/)
    .map((piece, index) => (index % 2 ? h("code", {}, piece) : piece));
}

export function section(title, aside, ...children) {
  return h("section.section", {}, h("header", {}, h("h3", {}, title), aside && h("span.muted", {}, aside)), children);
}

export function empty(...message) {
  return h("p.empty", {}, message);
}

/** Large figures, from [figure, words, words when the figure is 1]. */
export function tiles(entries) {
  const tile = ([figure, words, singular = words]) =>
    h(".tile", {}, h("b", {}, figure), h("span", {}, String(figure) === "1" ? singular : words));
  return h(".tiles", {}, entries.map(tile));
}

/** A `details` element whose body is made when it is first opened. */
export function disclosure(summary, makeBody, open = false) {
  const body = h(".disclosed");
  const make = () => body.hasChildNodes() || fill(body, makeBody());
  if (open) make();
  return h("details.disclosure", { open, ontoggle: make }, h("summary", {}, summary), body);
}

/** Fill `element` with what `make` resolves to, or with its error. Of overlapping calls, the last one wins. */
export async function load(element, make, waiting = "Waiting for the kernel…") {
  const turn = (element.turn = Symbol());
  const slow = setTimeout(() => element.turn === turn && fill(element, h("p.empty.waiting", {}, waiting)), 300);
  const isCurrent = () => element.turn === turn;
  element.setAttribute("aria-busy", "true");
  const content = await make(isCurrent).catch((error) => h("p.empty.problem", { role: "status" }, error.message));
  clearTimeout(slow);
  if (isCurrent()) fill(element, content).removeAttribute("aria-busy");
  return isCurrent();
}

/** Scroll within `container` alone. `scrollIntoView` would move the whole notebook. */
export function scrollTo(container, element) {
  if (!element) return;
  const outer = container.getBoundingClientRect();
  const inner = element.getBoundingClientRect();
  if (inner.top < outer.top + 28 || inner.bottom > outer.bottom) {
    container.scrollTop += inner.top - outer.top - outer.height / 3;
  }
}

export function download(name, text, type) {
  const url = URL.createObjectURL(new Blob([text], { type }));
  h("a", { href: url, download: name.replace(/[^\p{L}\p{N}._-]+/gu, "_") }).click();
  setTimeout(() => URL.revokeObjectURL(url), 10_000);
}
