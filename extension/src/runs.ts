/** What the explorer leaves in a cell's outputs, and which line of which cell each of its places means. */

import { ICellModel, isCodeCellModel } from '@jupyterlab/cells';
import { INotebookModel } from '@jupyterlab/notebook';

export const MIME_TYPE = 'application/vnd.compile-explorer.v1+json';

export interface IPlace {
  file: string;
  /** Counts from 1. */
  line: number;
  /** The line's text when it was compiled. */
  code: string;
  /** The whole file's text, where that is known. */
  source?: string;
}

export interface IMark extends IPlace {
  kind: string;
  text: string;
}

export interface ITotals {
  model: string;
  version: number;
  engine: string;
  calls: number | null;
  compilations: number | null;
  compile_seconds: number | null;
  graphs: number | null;
  kernels: number | null;
  breaks: number | null;
  top: string | null;
}

/** One explorer, under the cell at `index`. */
export interface IRun {
  index: number;
  executionCount: number | null;
  history: ITotals[];
  marks: IMark[];
}

export interface ILine {
  index: number;
  line: number;
}

export function runsOf(notebook: INotebookModel): IRun[] {
  const runs: IRun[] = [];
  [...notebook.cells].forEach((cell, index) => {
    if (!isCodeCellModel(cell)) {
      return;
    }
    for (let position = 0; position < cell.outputs.length; position++) {
      // A notebook may come from anyone, so nothing about the payload is taken on trust.
      const payload = cell.outputs.get(position).data[MIME_TYPE] as Record<string, unknown> | undefined;
      if (payload) {
        const history = objectsIn<ITotals>(payload.history);
        const marks = objectsIn<IMark>(payload.marks).filter(mark => typeof mark.code === 'string');
        runs.push({ index, executionCount: cell.executionCount, history, marks });
      }
    }
  });
  return runs;
}

/**
 * A cell's file name is the kernel's own affair, so a place is found by its text. It follows a line that has moved,
 * and is lost when the line is edited. Cells are tried from `near` upwards, and then downwards.
 */
export function findLine(notebook: INotebookModel, place: IPlace, near: number): ILine | null {
  const wanted = place.code.trim();
  if (!wanted || !isCellFile(place.file)) {
    return null;
  }
  const cells = [...notebook.cells].map((cell, index) => ({ index, lines: linesOf(cell) }));
  const ordered = [...cells.slice(0, near + 1).reverse(), ...cells.slice(near + 1)];
  const atItsLine = ordered.filter(({ lines }) => lines[place.line - 1]?.trim() === wanted);
  const unchanged = atItsLine.find(({ lines }) => lines.join('\n').trim() === place.source?.trim()) ?? atItsLine[0];
  if (unchanged) {
    return { index: unchanged.index, line: place.line };
  }
  for (const { index, lines } of ordered) {
    const position = lines.findIndex(line => line.trim() === wanted);
    if (position >= 0) {
      return { index, line: position + 1 };
    }
  }
  return null;
}

function isCellFile(file: string): boolean {
  return /ipykernel_\d+[\\/]|^<ipython-input-/.test(file);
}

function linesOf(cell: ICellModel): string[] {
  return cell.type === 'code' ? cell.sharedModel.getSource().split('\n') : [];
}

function objectsIn<T>(value: unknown): T[] {
  return Array.isArray(value) ? value.filter(item => item && typeof item === 'object') : [];
}
