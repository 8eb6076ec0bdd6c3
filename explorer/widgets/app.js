// The explorer: tabs over one callable, and the selection that all of its views share.
//
// `mount(element, payload, host)` draws it, and resolves to a function that takes it down. A host may have
// `request(message)`, which reaches a kernel; `plotly()`, which loads plotly.js, or `plot(element, figure)`;
// and `state`, an object in which the open tab and the like outlive one mounting.

import { breaksView } from "./breaks.js";
import { button, fill, h, icon, load, menu } from "./dom.js";
import { exploreView } from "./explore.js";
import { findingsView } from "./findings.js";
import { fusionsView } from "./fusions.js";
import { graphView } from "./graph.js";
import { guardsView } from "./guards.js";
import { kernelsView } from "./kernels.js";
import { memoryView } from "./memory.js";
import { openModel } from "./model.js";
import { recompilesView } from "./recompiles.js";
import { openStore } from "./store.js";
import { tablesView } from "./tables.js";
import { followTheme } from "./theme.js";

const NOTHING = { nodes: new Set(), lines: new Set(), kernels: new Set(), focus: {} };

const TABS = [
  { name: "Explore", view: exploreView, ofOneGraph: true },
  { name: "Findings", view: findingsView, count: (app) => app.overview.findings.length, alarming: true },
  { name: "Fusions", view: fusionsView, ofOneGraph: true },
  { name: "Kernels", view: kernelsView, count: ({ model }) => model.targetsOf.size },
  { name: "Memory", view: memoryView },
  {
    name: "Recompiles",
    view: recompilesView,
    count: ({ model }) => model.causes.flatMap((cause) => cause.compilations).length,
    alarming: true,
  },
  { name: "Guards", view: guardsView },
  { name: "Breaks", view: breaksView, count: ({ model }) => model.counts.breaks, alarming: true },
  { name: "Tables", view: tablesView },
];

export async function mount(element, payload, host = {}) {
  // JupyterLab would take the arrow keys and letters as commands to the notebook.
  const root = h("div", { class: "cx", "data-lm-suppress-shortcuts": "true" });
  const stopFollowing = followTheme(root);
  const app = new App(root, host);
  fill(element, root);
  try {
    await app.start(payload);
  } catch (error) {
    root.classList.add("cx-short");
    fill(root, h("p.empty.problem", { role: "status" }, error.message));
  }
  return () => {
    stopFollowing();
    app.leaveView();
    root.remove();
  };
}

class App {
  constructor(root, host) {
    this.root = root;
    this.host = host;
    this.state = Object.assign(host.state ?? {}, { tab: "Explore", position: 0, ...host.state });
    this.selection = NOTHING;
    this.listeners = [];
    this.cleanups = [];
    this.bar = h("nav.bar");
    this.notice = h(".notice");
    this.body = h(".body", { role: "tabpanel" });
  }

  async start(payload) {
    this.store = await openStore(payload, this.host);
    this.overview = await this.store.part("overview");
    if (!this.overview.models.length) throw new Error("Nothing was compiled, so there is nothing to explore.");
    fill(this.root, !this.overview.graphOnly && this.bar, this.notice, this.body);
    await this.useModel(this.state.position);
    await this.open(this.state.tab);
  }

  async useModel(position) {
    if (this.model?.position === position) return;
    this.model = await openModel(this.store, this.overview, position);
    if (this.state.position !== position || !this.state.picture) {
      const [graph, stage, grouping] = this.model.opening ?? [this.model.graphs[0]?.graph];
      this.state.picture = { graph, stage, grouping, scope: 0 };
    }
    this.state.position = position;
    this.selection = NOTHING;
  }

  /** Show a tab, and in it a selection, if one is given. */
  async open(name, selection) {
    this.leaveView();
    this.state.tab = name;
    this.selection = selection ?? this.selection;
    this.drawBar();
    const view = this.overview.graphOnly ? graphView : TABS.find((tab) => tab.name === name).view;
    this.body.dataset.view = name;
    if (await load(this.body, async () => view(this))) {
      this.body.scrollTop = 0;
      this.select(this.selection);
    }
  }

  leaveView() {
    this.listeners = [];
    for (const cleanup of this.cleanups.splice(0)) cleanup();
  }

  /** `listener(selection, source)` hears every selection until the tab is left, and the current one when it is shown. */
  onSelect(listener) {
    this.listeners.push(listener);
  }

  /** `source` is the element in which the user chose, which need not scroll to show the choice. */
  select(selection, source) {
    this.selection = selection ?? NOTHING;
    for (const listener of this.listeners) listener(this.selection, source);
  }

  /** Go to another graph, at the same stage if it has that one. */
  useGraph(graph) {
    const { picture } = this.state;
    const stages = this.model.stages.get(graph) ?? [];
    if (graph === picture.graph) return;
    const stage = stages.includes(picture.stage) ? picture.stage : stages.at(-1);
    Object.assign(picture, { graph, stage, scope: 0 });
  }

  /** Tell the JupyterLab extension of a line. With `reveal` it moves the cursor there. */
  async jump(file, line, reveal) {
    const source = await this.model.part("source", file).catch(() => null);
    const code = source?.split(/\r\n|\r|\n/)[line - 1]?.trim() ?? "";
    const detail = { file, line, code, source, reveal };
    this.root.dispatchEvent(new CustomEvent("compile-explorer:jump", { bubbles: true, composed: true, detail }));
  }

  /** Why the session cannot be asked, or null if it can. */
  get whyNotLive() {
    const offline = "This is a saved view. That needs a live session: run the model again in a notebook.";
    return this.model.whyNotLive ?? (this.store.hasKernel ? null : offline);
  }

  act(action, parameters = {}) {
    return this.store.request({ action, model: this.model.position, arguments: parameters });
  }

  /** A button that asks the session and shows the answer in `output`; without a session, one that says why not. */
  liveButton(label, title, output, makeAnswer) {
    const ask = (event) => {
      event.stopPropagation();
      load(output, makeAnswer, "Working…");
    };
    return button(label, ask, { disabled: Boolean(this.whyNotLive), title: this.whyNotLive ?? title });
  }

  drawBar() {
    const { models } = this.overview;
    const change = (position) => this.useModel(position).then(() => this.open(this.state.tab));
    const measure = (label, title, action) =>
      this.liveButton(label, title, this.notice, () => this.act(action).then(() => null));
    const enlarge = () => (document.fullscreenElement ? document.exitFullscreen() : this.root.requestFullscreen());
    fill(
      this.bar,
      h(
        ".tabs",
        { role: "tablist" },
        TABS.map((tab) => this.tabButton(tab)),
      ),
      models.length > 1 &&
        menu(
          "Callable",
          models.map(({ title }, at) => [at, title]),
          this.model.position,
          change,
        ),
      this.graphMenu(),
      measure(
        "Bench",
        "Time eager, the compiled code and each kernel, on made-up inputs of the recorded shapes",
        "bench",
      ),
      measure("Check", "Compare each op with eager, on made-up inputs of the recorded shapes", "check"),
      button(icon("M1 4V1H4M8 1H11V4M11 8V11H8M4 11H1V8"), enlarge, {
        title: "Full screen",
        "aria-label": "Full screen",
      }),
    );
  }

  graphMenu() {
    const { model, state } = this;
    const options = model.graphs.map(({ graph }) => [graph, model.graphTitle(graph)]);
    const change = (graph) => {
      this.useGraph(graph);
      this.open(state.tab, NOTHING);
    };
    const isWanted = options.length > 1 && TABS.find((tab) => tab.name === state.tab).ofOneGraph;
    return isWanted && menu("Graph", options, state.picture.graph, change);
  }

  tabButton({ name, count, alarming }) {
    const figure = count?.(this);
    const properties = { type: "button", role: "tab", "data-tab": name, onclick: () => this.open(name) };
    return h(
      "button.tab",
      { ...properties, "aria-selected": String(name === this.state.tab) },
      name,
      figure > 0 && h(alarming ? "span.count.alarming" : "span.count", {}, figure),
    );
  }
}
