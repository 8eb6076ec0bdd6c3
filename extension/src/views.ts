/** The explorer's own views. The server hands over the installed ones, so this bundle holds no second copy. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

export interface IHost {
  plot?: (element: HTMLElement, figure: object) => Promise<void>;
}

export interface IViews {
  /** Resolves to a function that takes the views down again. */
  mount: (element: HTMLElement, payload: unknown, host: IHost) => Promise<() => void>;
}

/** Returns a function that fetches the views once, when a saved output first needs them. */
export function viewsLoader(settings: ServerConnection.ISettings): () => Promise<IViews> {
  let loading: Promise<IViews> | null = null;
  return () =>
    (loading ??= load(settings).catch(error => {
      loading = null;
      throw error;
    }));
}

async function load(settings: ServerConnection.ISettings): Promise<IViews> {
  const address = URLExt.join(settings.baseUrl, 'compile-explorer', 'views');
  const response = await ServerConnection.makeRequest(address, {}, settings);
  if (!response.ok) {
    throw new Error(`the server answered ${response.status}; run "compile-explorer doctor"`);
  }
  const { script, style } = await response.json();
  document.head.append(Object.assign(document.createElement('style'), { textContent: style }));
  const url = URL.createObjectURL(new Blob([script], { type: 'text/javascript' }));
  try {
    return (await import(/* webpackIgnore: true */ url)).default;
  } finally {
    URL.revokeObjectURL(url);
  }
}
