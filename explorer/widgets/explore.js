// Source, graph, kernel code and time on one screen. A choice in any of them lights up in the others.

import { h } from "./dom.js";
import { graphView } from "./graph.js";
import { listingView } from "./listing.js";
import { sourceView } from "./source.js";
import { timebarView } from "./timebar.js";

export async function exploreView(app) {
  const orReason = (view) => view(app).catch((error) => h(".pane", {}, h("p.empty.problem", {}, error.message)));
  // The graph hears of a selection first, since it may move to another graph, which the others then follow.
  const graph = await orReason(graphView);
  const source = await orReason(sourceView);
  const ofThisGraph = () => app.model.kernels.filter((kernel) => kernel.graph === app.state.picture.graph);
  const texts = h(".texts", {}, source, app.model.counts.kernels > 0 && listingView(app, ofThisGraph));
  return h(".explore", {}, h(".panes", {}, texts, graph), timebarView(app));
}
