// The parts of a report (see parts.py): from the payload where they were packed, and otherwise from the kernel.

const FORMAT = 1;

export async function gunzip(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

export async function openStore(payload, host) {
  if (payload?.format !== FORMAT) {
    throw new Error("This output was saved by another release of compile-explorer. Run the cell again.");
  }
  const lines = await gunzip(payload.data).catch(() => {
    throw new Error("This saved output is damaged. Run the cell again.");
  });
  const parts = lines
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));
  return new Store(new Map(parts.map(([key, part]) => [JSON.stringify(key), part])), host);
}

class Store {
  constructor(parts, host) {
    this.parts = parts;
    this.host = host;
    this.hasKernel = Boolean(host.request);
  }

  async request(message, what = "This") {
    if (!this.hasKernel)
      throw new Error(`${what} needs a kernel: it was not saved here. Run the cell again to see it.`);
    return this.host.request(message);
  }

  async part(...key) {
    const name = JSON.stringify(key);
    if (!this.parts.has(name)) this.parts.set(name, await this.request({ part: key }, `This ${key[0]}`));
    return this.parts.get(name);
  }

  async table(position, name) {
    const columns = Object.entries(await this.part("table", position, name));
    const row = (_, index) => Object.fromEntries(columns.map(([column, cells]) => [column, cells[index]]));
    return (columns[0]?.[1] ?? []).map(row);
  }
}
