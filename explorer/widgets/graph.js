// The graph at one stage, folded by module or grouped by kernel.

import { Canvas } from "./canvas.js";
import { groupDetails, nodeDetails } from "./details.js";
import { button, download, empty, fill, h, light, load, menu, segments } from "./dom.js";
import { duration, known, size, total } from "./format.js";
import { drawScene, sceneFile } from "./scene.js";

// The inside of a kernel of so few nodes says less than the picture around it.
const SMALL_LAUNCH = 16;
const STAGE_NAMES = { aten: "ATen" };
const GROUPINGS = [
  ["kernel", "by kernel"],
  ["module", "by module"],
  ["none", "unfolded"],
];
const COLOURINGS = [
  ["kernel", "colour: kernel"],
  ["seconds", "colour: time"],
  ["bytes", "colour: bytes"],
];

export async function graphView(app) {
  const view = new GraphView(app);
  if (!app.model.counts.nodes) return h(".pane.graph", {}, empty("No graph was captured."));
  await app.model.table("nodes");
  await view.draw();
  app.onSelect((selection, source) => view.follow(selection, source));
  return view.pane;
}

/** The middle of the topmost boxes, on which a picture that is too wide opens. */
function spine({ boxes }) {
  const top = boxes.toSorted((a, b) => a.at[1] - b.at[1]).slice(0, 12);
  const middles = top.map(({ at: [x, , width] }) => x + width / 2);
  return (Math.min(...middles) + Math.max(...middles)) / 2;
}

class GraphView {
  constructor(app) {
    this.app = app;
    this.model = app.model;
    this.picture = app.state.picture;
    this.canvas = new Canvas();
    app.cleanups.push(() => this.canvas.observer.disconnect());
    this.header = h("header");
    this.trail = h(".trail");
    this.message = h(".message");
    this.legend = h(".legend");
    this.details = h(".details");
    this.found = h("span.muted.found");
    this.searchBox = h("input.search", {
      type: "search",
      placeholder: "Search nodes",
      "aria-label": "Search nodes",
      oninput: () => this.search(0),
      onkeydown: (event) => event.key === "Enter" && this.search(event.shiftKey ? -1 : 1),
    });
    const stage = h(
      ".stage",
      {},
      this.canvas.element,
      this.message,
      this.trail,
      this.tools(),
      this.legend,
      this.details,
    );
    this.pane = h(".pane.graph", {}, this.header, stage);
  }

  get nodes() {
    return this.model.nodesOf(this.picture.graph, this.picture.stage);
  }

  tools() {
    const { canvas, picture } = this;
    const tool = (label, title, action) => button(label, action, { title, "aria-label": title });
    const save = (suffix, type, make) => () =>
      this.scene && download(`${this.model.title}-${picture.stage}.${suffix}`, make(), type);
    const image = () => sceneFile(this.scene.element, this.drawing, getComputedStyle(canvas.element).backgroundColor);
    return h(
      ".tools",
      {},
      tool("+", "Zoom in", () => canvas.zoom(1)),
      tool("−", "Zoom out", () => canvas.zoom(-1)),
      tool("Fit", "Fit the graph", () => canvas.fit()),
      tool("SVG", "Download SVG", save("svg", "image/svg+xml", image)),
      tool(
        "DOT",
        "Download DOT",
        save("dot", "text/vnd.graphviz", () => this.drawing.dot),
      ),
    );
  }

  drawHeader() {
    const { app, picture } = this;
    const stages = this.model.stages.get(picture.graph) ?? [];
    const hasKernels = this.nodes.some((node) => node.kernel);
    if (picture.grouping === "kernel" && !hasKernels) picture.grouping = "module";
    const change = (changes) => this.go({ scope: 0, ...changes });
    const toStage = (stage) => change({ stage, grouping: stage === "scheduled" ? "kernel" : picture.grouping });
    const recolour = (colouring) => {
      app.state.colouring = colouring;
      this.paint();
    };
    fill(
      this.header,
      stages.length > 1 &&
        segments(
          "Stage",
          stages.map((each) => [each, STAGE_NAMES[each] ?? each]),
          picture.stage,
          toStage,
        ),
      menu("Grouping", GROUPINGS.slice(hasKernels ? 0 : 1), picture.grouping, (grouping) => change({ grouping })),
      menu("Colour", COLOURINGS, app.state.colouring, recolour),
      h(".searching", {}, this.searchBox, this.found),
    );
  }

  async go(changes) {
    Object.assign(this.picture, changes);
    await this.draw();
    this.highlight(this.app.selection, true);
  }

  async draw() {
    this.drawHeader();
    this.app.drawBar(); // the graph may be another one
    const { graph, stage, grouping, scope } = this.picture;
    const { nodes } = this;
    this.scene = undefined;
    await load(this.message, async (isCurrent) => {
      if (!nodes.length) return empty("This graph has no nodes.");
      const drawing = await this.model.part("drawing", graph, stage, grouping, scope);
      if (isCurrent()) this.show(drawing, nodes);
    });
    if (!this.scene && scope !== 0)
      fill(this.trail, h("button.link", { onclick: () => this.go({ scope: 0 }) }, "Back to the top"));
  }

  show(drawing, nodes) {
    const choose = (item) => this.choose(item);
    const open = (item) => this.go({ scope: item.opens });
    this.drawing = drawing;
    this.scene = drawScene(drawing, nodes, { onBox: choose, onFrame: choose, onOpen: open });
    this.canvas.show(this.scene.element, { width: drawing.width, height: drawing.height, startX: spine(drawing) });
    const step = ({ scope, title }) => h("button.link", { type: "button", onclick: () => this.go({ scope }) }, title);
    fill(this.trail, drawing.trail.length > 1 && drawing.trail.map((each, index) => [index > 0 && "›", step(each)]));
    this.paint();
  }

  choose(item) {
    const { model } = this;
    const ops = item.nodes.filter((node) => !node.parameter);
    const kernel = item.kind === "kernel" && model.kernel(ops[0].graph, ops.find((node) => node.kernel).kernel);
    const focus = known(item.opens) ? { group: item, ...(kernel && { kernel }) } : { node: item.nodes[0] };
    this.app.select(model.selectNodes(known(item.opens) ? ops : item.nodes.slice(0, 1), focus), this.pane);
  }

  paint() {
    if (!this.scene) return;
    const { model } = this;
    const { colouring = "kernel" } = this.app.state;
    const figureOf = (box) => total(box.nodes.filter((node) => !node.parameter).map((node) => model[colouring](node)));
    const figures = this.scene.boxes.map((box) =>
      colouring === "kernel" || box.kind === "port" ? null : figureOf(box),
    );
    const most = figures.reduce((a, b) => Math.max(a, b ?? 0), 0);
    const tint = ({ element, label, kind, nodes }) => {
      const node = kind === "kernel" ? nodes.find((each) => each.kernel) : kind === "op" && nodes[0];
      const hue = colouring === "kernel" && node ? model.hue(node) : undefined;
      for (const part of label ? [element, label] : [element]) {
        part.classList.toggle("cx-tinted", known(hue));
        part.style.setProperty("--hue", hue ?? "");
      }
    };
    [...this.scene.boxes, ...this.scene.frames].forEach(tint);
    this.scene.boxes.forEach(({ element }, index) => {
      element.classList.toggle("cx-heated", figures[index] > 0);
      element.style.setProperty("--heat", Math.sqrt(figures[index] / most) || 0);
    });
    const scale = most > 0 && ["0", h("i.heat-scale"), (colouring === "bytes" ? size : duration)(most)];
    fill(
      this.legend,
      colouring !== "kernel" &&
        (scale || (colouring === "bytes" ? "Sizes are unknown" : "Times are unknown: press Bench")),
    );
  }

  /** Light what is selected. Choices made elsewhere may need another graph, or another part of this one. */
  async follow(selection, source) {
    const { focus, nodes } = selection;
    const isElsewhere = source !== this.pane;
    const isOnView = () =>
      this.scene?.boxes.some((box) => box.kind !== "port" && box.nodes.some((node) => nodes.has(node)));
    if (focus.reveal) {
      focus.reveal = false;
      await this.descendTo(focus.node);
    } else if (isElsewhere && nodes.size && !isOnView()) {
      if (!this.nodes.some((node) => nodes.has(node))) this.app.useGraph(focus.graph);
      this.picture.scope = 0;
      await this.draw();
    }
    this.highlight(this.app.selection, true);
  }

  /** Open group after group, until the node has a box of its own, or a small kernel has. */
  async descendTo(node) {
    const boxOf = () => this.scene?.boxes.find((box) => box.kind !== "port" && box.nodes.includes(node));
    if (!boxOf()) {
      Object.assign(this.picture, { graph: node.graph, stage: node.stage, scope: 0 });
      await this.draw();
    }
    const isSmallLaunch = (box) => ["kernel", "library"].includes(box.kind) && box.nodes.length <= SMALL_LAUNCH;
    while (known(boxOf()?.opens) && !isSmallLaunch(boxOf())) {
      this.picture.scope = boxOf().opens;
      await this.draw();
    }
  }

  highlight({ nodes, focus }, reveal) {
    const { app, scene } = this;
    const open = () => this.go({ scope: focus.group.opens });
    const isGroupOnView = scene && [...scene.boxes, ...scene.frames].includes(focus.group);
    fill(
      this.details,
      focus.node ? nodeDetails(app, focus.node) : isGroupOnView && groupDetails(app, focus.group, open),
    );
    if (!scene) return;
    const lit = new Set(
      scene.boxes.filter((box) =>
        light(
          box.element,
          box.nodes.some((node) => nodes.has(node)),
        ),
      ),
    );
    for (const frame of scene.frames) {
      light(
        frame.element,
        frame === focus.group || (frame.kind === "kernel" && frame.nodes.some((node) => nodes.has(node))),
      );
    }
    for (const edge of scene.edges)
      light(edge.element, lit.has(scene.boxes[edge.from]) || lit.has(scene.boxes[edge.to]));
    const first = [...lit].find((box) => box.nodes.includes(focus.node)) ?? [...lit][0];
    if (reveal && first) this.canvas.reveal(first.at, this.details.offsetHeight);
  }

  /** Go to the first node that matches the search box, or `step` matches on. */
  search(step) {
    const query = this.searchBox.value.trim().toLowerCase();
    const has = (node) =>
      [node.node, node.op, node.module, node.kernel].some((word) => word?.toLowerCase().includes(query));
    const isExact = (node) => node.node?.toLowerCase() === query;
    const matching = query ? this.nodes.filter(has) : [];
    const matches = matching.toSorted((a, b) => isExact(b) - isExact(a) || Boolean(a.parameter) - Boolean(b.parameter));
    this.match = step && matches.length ? (this.match + step + matches.length) % matches.length : 0;
    fill(this.found, query && `${matches.length ? this.match + 1 : 0}/${matches.length}`);
    const node = matches[this.match];
    this.app.select(node && this.model.selectNodes([node], { node, reveal: true }));
  }
}
