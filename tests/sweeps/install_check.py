"""`make install-check`: install the last commit from a wheel and from a git URL, and use it away from the checkout.

Each goes into a new environment with no Node on PATH. The dependencies are borrowed from the running environment,
since torch is several gigabytes.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]

USE = """
import sys, nbclient, nbformat, explorer, compiler
assert explorer.__file__.startswith(sys.prefix) and compiler.__file__.startswith(sys.prefix), explorer.__file__
cells = [
    "%load_ext explorer\\nimport sys, torch, explorer\\nassert explorer.__file__.startswith(sys.prefix)",
    "x, b = torch.randn(4, 8), torch.randn(8)",
    "%%compile -o report\\ny = (x + b).relu().sum(1)",
    "torch.testing.assert_close(y, (x + b).relu().sum(1))\\nassert len(report.table('kernels')) == 1",
    "explorer.save_html(report, 'run.html')",
]
notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
nbclient.execute(notebook, kernel_name="python3")
assert any("application/vnd.compile-explorer.v1+json" in out.get("data", {}) for out in notebook.cells[2].outputs)
"""


def run(*command, **settings):
    done = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **settings)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))}\n{done.stdout}")
    return done.stdout


def new_environment(folder):
    """Return its python and its environment variables."""
    venv.create(folder)
    python = folder / "bin" / "python"
    packages = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    # A path in a .pth file is not searched for .pth files itself, so the editable install stays out of sight.
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    ours = Path(sys.prefix, "share/jupyter/labextensions")
    shutil.copytree(ours, folder / "share/jupyter/labextensions", ignore=shutil.ignore_patterns("compile-explorer"))
    (folder / "share/jupyter/lab").symlink_to(ours.with_name("lab"))
    for tool in ("g++", "as", "ld", "git", "sh"):
        (folder / "bin" / tool).symlink_to(shutil.which(tool))
    return python, os.environ | {"PATH": str(folder / "bin"), "COMPILER_CACHE_DIR": str(folder / "cache")}


def check(requirement, folder):
    python, variables = new_environment(folder)
    there = {"cwd": folder, "env": variables}
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement, **there)
    run(python, "-c", USE, **there)
    listing = run(python, "-c", "from jupyterlab.labextensions import main; main(['list'])", **there)
    assert any("compile-explorer" in line and "OK" in line for line in listing.splitlines()), listing
    assert len(list(folder.glob("share/compile-explorer/notebooks/*.ipynb"))) == 8
    print(run(folder / "bin" / "compile-explorer", "doctor", **there))
    print(f"{requirement}: passed\n")


def main():
    with tempfile.TemporaryDirectory(prefix="compile-explorer-install-") as name:
        scratch = Path(name)
        run("git", "clone", "--quiet", CHECKOUT, scratch / "clone")
        run(sys.executable, scratch / "clone" / "extension" / "build.py", "--check")
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", scratch, scratch / "clone")
        (wheel,) = scratch.glob("*.whl")
        check(wheel, scratch / "from-wheel")
        check(f"git+{CHECKOUT.as_uri()}", scratch / "from-git")


if __name__ == "__main__":
    main()
