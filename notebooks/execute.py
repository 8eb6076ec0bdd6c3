"""Runs the tutorials and saves their outputs: `python notebooks/execute.py [PREFIX ...]`.

The explorer's payload is dropped, since it holds this machine's paths and timings. The summaries stay.
"""

import os
import sys
from pathlib import Path

import nbclient
import nbformat

PAYLOAD = "application/vnd.compile-explorer.v1+json"
INVITATION = "<p><em>Run the cell to open the explorer here.</em></p>"
KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(
        notebook, cwd=str(path.parent), record_timing=False, store_widget_state=False, coalesce_streams=True
    )
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for output in cell.outputs:
                if PAYLOAD in output.get("data", {}):
                    output.data = {"text/plain": output.data["text/plain"], "text/html": INVITATION}
                    output.metadata = {}
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for tutorial in sorted(Path(__file__).parent.glob("*.ipynb")):
        if tutorial.name.startswith(tuple(sys.argv[1:] or [""])):
            execute(tutorial)
            print(f"Ran {tutorial.name}")
