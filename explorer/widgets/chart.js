// A plotly figure from drawing/figures.py, in the explorer's theme.

import { empty, fill, h } from "./dom.js";

const CONFIG = { displaylogo: false, responsive: true, displayModeBar: false };

/** `onPoint` gets the custom data of a point that is clicked. `otherwise` shows if there is no such figure. */
export function chart(app, name, otherwise, onPoint) {
  const holder = h(".chart", { "data-figure": name, "aria-busy": "true" });
  draw(app, holder, name, otherwise, onPoint)
    .catch((error) => fill(holder, h("p.empty.problem", {}, error.message)).classList.remove("cx-plotted"))
    .finally(() => holder.removeAttribute("aria-busy"));
  return holder;
}

async function draw(app, holder, name, otherwise, onPoint) {
  const { host, root } = app;
  const figure = await app.model.part("figure", name);
  if (!figure) return fill(holder, empty(otherwise));
  if (!host.plotly && !host.plot) throw new Error("This chart needs a kernel. Run the cell again to see it.");
  fill(holder, h("p.empty.waiting", {}, "Loading plotly…"));
  holder.classList.add("cx-plotted");
  const plotly = await host.plotly?.();
  await new Promise(requestAnimationFrame); // by now the view is on the page, and has a width
  if (!holder.isConnected) return;
  const area = h("div");
  fill(holder, area);
  const { color, fontFamily } = getComputedStyle(holder);
  const layout = { ...structuredClone(figure.layout), font: { color, family: fontFamily, size: 11 } };
  if (plotly) {
    await plotly.newPlot(area, structuredClone(figure.data), layout, CONFIG);
    const themes = new MutationObserver(() => plotly.relayout(area, { "font.color": getComputedStyle(holder).color }));
    const sizes = new ResizeObserver(() => area.offsetWidth && plotly.relayout(area, { width: holder.clientWidth }));
    themes.observe(root, { attributeFilter: ["data-theme"] });
    sizes.observe(holder);
    app.cleanups.push(
      () => themes.disconnect(),
      () => sizes.disconnect(),
      () => plotly.purge(area),
    );
  } else await host.plot(area, { data: figure.data, layout, config: CONFIG });
  holder.querySelector(".js-plotly-plot")?.on?.("plotly_click", ({ points: [point] }) => onPoint(point.customdata));
}
