/** Shows an explorer output: the live widget while its kernel has it, and otherwise the tables saved in the output. */

import { IRenderMime, IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { Panel, Widget } from '@lumino/widgets';

import { element } from './elements';
import { MIME_TYPE } from './runs';
import { IHost, IViews } from './views';

const WIDGET_MIME_TYPE = 'application/vnd.jupyter.widget-view+json';
const PLOTLY_MIME_TYPE = 'application/vnd.plotly.v1+json';
/** With no kernel the widget manager never answers. */
const WIDGET_PATIENCE_MILLISECONDS = 800;

export class ExplorerRenderer extends Panel implements IRenderMime.IRenderer {
  private _live: Widget | null = null;
  private _saved: Widget | null = null;
  private _watcher: MutationObserver | null = null;

  constructor(
    private readonly _registry: IRenderMimeRegistry,
    private readonly _loadViews: () => Promise<IViews>
  ) {
    super();
    this.addClass('cex-output');
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this._clear();
    if (model.trusted && model.data[WIDGET_MIME_TYPE] && this._registry.getFactory(WIDGET_MIME_TYPE)) {
      const live = (this._live = this._registry.createRenderer(WIDGET_MIME_TYPE));
      live.hide();
      this.addWidget(live);
      const patience = new Promise(resolve => window.setTimeout(resolve, WIDGET_PATIENCE_MILLISECONDS));
      await Promise.race([live.renderModel(model).catch(() => undefined), patience]);
      if (live.isDisposed) {
        return;
      }
      // The widget may still arrive, when a busy kernel answers, and it leaves when its kernel closes it.
      this._watcher = new MutationObserver(() => void this._choose(model));
      this._watcher.observe(live.node, { childList: true });
    }
    await this._choose(model);
  }

  dispose(): void {
    this._clear();
    super.dispose();
  }

  private async _choose(model: IRenderMime.IMimeModel): Promise<void> {
    const isLive = Boolean(this._live?.node.childElementCount);
    this._live?.setHidden(!isLive);
    if (isLive) {
      this._saved?.dispose();
      this._saved = null;
    } else if (!this._saved) {
      await this._showSaved(model);
    }
  }

  private async _showSaved(model: IRenderMime.IMimeModel): Promise<void> {
    const saved = (this._saved = new Widget());
    saved.addClass('cex-saved');
    this.addWidget(saved);
    try {
      const views = await this._loadViews();
      const unmount = await views.mount(saved.node, model.data[MIME_TYPE], this._host());
      if (saved.isDisposed) {
        unmount();
      } else {
        saved.disposed.connect(() => unmount());
      }
    } catch (error) {
      const cause = error instanceof Error ? error.message : String(error);
      saved.node.replaceChildren(element('p', 'cex-empty', `The saved explorer cannot be shown: ${cause}`));
    }
  }

  private _host(): IHost {
    if (!this._registry.getFactory(PLOTLY_MIME_TYPE)) {
      return {};
    }
    return {
      plot: async (target, figure) => {
        const chart = this._registry.createRenderer(PLOTLY_MIME_TYPE);
        target.replaceChildren(chart.node);
        this._saved?.disposed.connect(() => chart.dispose());
        await chart.renderModel(this._registry.createModel({ data: { [PLOTLY_MIME_TYPE]: figure as never } }));
      }
    };
  }

  private _clear(): void {
    this._watcher?.disconnect();
    this._live?.dispose();
    this._saved?.dispose();
    this._live = this._saved = null;
  }
}
