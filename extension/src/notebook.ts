/** Keeps one notebook's gutters in step with its outputs, and follows the explorer's links to lines. */

import { EditorView } from '@codemirror/view';
import { Cell } from '@jupyterlab/cells';
import { CodeMirrorEditor } from '@jupyterlab/codemirror';
import { NotebookPanel } from '@jupyterlab/notebook';

import { editorExtension, lightLine, showMarks } from './gutter';
import { findLine, ILine, IMark, IPlace, IRun, runsOf } from './runs';

const JUMP_EVENT = 'compile-explorer:jump';
/** Each keystroke and each line of output changes the notebook. */
const SETTLE_MILLISECONDS = 150;

export class MarkedNotebook {
  runs: IRun[] = [];

  private _marks = new Map<Cell, Map<number, IMark[]>>();
  private _prepared = new WeakSet<Cell>();
  private _lit: Cell | null = null;
  private _timer = 0;

  constructor(
    readonly panel: NotebookPanel,
    private readonly _onChange: () => void
  ) {
    const refreshSoon = () => {
      window.clearTimeout(this._timer);
      this._timer = window.setTimeout(() => this._refresh(), SETTLE_MILLISECONDS);
    };
    panel.content.modelContentChanged.connect(refreshSoon);
    void panel.context.ready.then(refreshSoon);
    panel.node.addEventListener(JUMP_EVENT, event => {
      const { reveal, ...place } = (event as CustomEvent<IPlace & { reveal?: boolean }>).detail;
      const near = panel.content.widgets.findIndex(cell => event.composedPath().includes(cell.node));
      void this.jump({ ...place, code: place.code ?? '' }, near, Boolean(reveal));
    });
  }

  /** Light a place's line. With `reveal`, also scroll there and put the cursor on it. */
  async jump(place: IPlace, near: number, reveal: boolean): Promise<void> {
    const found = this.locate(place, near);
    const earlier = this._lit && viewOf(this._lit);
    if (earlier) {
      lightLine(earlier, null);
    }
    if (!found) {
      return;
    }
    const cell = (this._lit = reveal ? await this.revealCell(found.index) : this.panel.content.widgets[found.index]);
    const view = viewOf(cell);
    if (view) {
      lightLine(view, found.line);
      if (reveal) {
        view.dispatch({ selection: { anchor: view.state.doc.line(found.line).from }, scrollIntoView: true });
        view.focus();
      }
    }
  }

  locate(place: IPlace, near: number): ILine | null {
    return this.panel.model && findLine(this.panel.model, place, near);
  }

  async revealCell(index: number): Promise<Cell> {
    const notebook = this.panel.content;
    notebook.activeCellIndex = index;
    await notebook.scrollToItem(index, 'start');
    await notebook.widgets[index].ready;
    return notebook.widgets[index];
  }

  private _refresh(): void {
    if (this.panel.isDisposed || !this.panel.model) {
      return;
    }
    const cells = this.panel.content.widgets;
    this.runs = runsOf(this.panel.model);
    this._marks = new Map(cells.map(cell => [cell, new Map()]));
    for (const run of this.runs) {
      run.marks.forEach(mark => this._place(mark, run.index));
    }
    cells.filter(cell => cell.model.type === 'code').forEach(cell => void this._draw(cell));
    this._onChange();
  }

  private _place(mark: IMark, near: number): void {
    const found = this.locate(mark, near);
    const byLine = found && this._marks.get(this.panel.content.widgets[found.index]);
    if (found && byLine) {
      const others = (byLine.get(found.line) ?? []).filter(other => other.text !== mark.text);
      byLine.set(found.line, [...others, mark]);
    }
  }

  /** A cell that is out of sight gets its editor only when it is scrolled to. */
  private async _draw(cell: Cell): Promise<void> {
    await cell.ready;
    const view = viewOf(cell);
    if (!view) {
      return;
    }
    if (!this._prepared.has(cell)) {
      this._prepared.add(cell);
      cell.editor?.injectExtension(editorExtension);
    }
    showMarks(view, this._marks.get(cell) ?? new Map());
  }
}

function viewOf(cell: Cell): EditorView | null {
  return !cell.isDisposed && cell.editor instanceof CodeMirrorEditor ? cell.editor.editor : null;
}
