"""`make test-matrix`: the front end's tests on each supported CPython, with the oldest and the newest torch.

    python -m tests.sweeps.matrix [--folder DIR] [PYTHON ...]

Each environment is made once, in the folder: CPython from conda-forge, then torch from PyPI (several GB each).
Given paths of Python programs that already have torch, numpy and pytest, it uses those and installs nothing.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MATRIX = (("3.11", "torch==2.11.*"), ("3.12", "torch==2.11.*"), ("3.13", "torch"), ("3.14", "torch"))
TESTS = ("tests/bytecode", "tests/tracer", "tests/cases", "tests/guards", "tests/driver/test_compiled_callables.py")
NEED_MODEL_LIBRARIES = ("--ignore=tests/tracer/test_real_models.py", "-k", "not resnet")


def environment(folder, version, torch):
    prefix = folder / f"python-{version}"
    python, ready = prefix / "bin" / "python", prefix / ".installed"
    if not ready.exists():
        conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
        if conda is None:
            sys.exit("the matrix needs micromamba, mamba or conda on PATH, to fetch each CPython from conda-forge")
        subprocess.run(
            [conda, "create", "-y", "-p", prefix, "-c", "conda-forge", f"python={version}", "pip"], check=True
        )
        subprocess.run([python, "-m", "pip", "install", torch, "numpy", "pytest"], check=True)
        ready.touch()
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pythons", nargs="*", type=Path)
    parser.add_argument("--folder", type=Path, default=ROOT / ".matrix")
    arguments = parser.parse_args()
    results = []
    for python in arguments.pythons or (environment(arguments.folder.resolve(), *row) for row in MATRIX):
        describe = "import platform, torch; print('CPython', platform.python_version(), 'torch', torch.__version__)"
        name = subprocess.run([python, "-c", describe], check=True, capture_output=True, text=True).stdout.strip()
        print(name, flush=True)
        tests = subprocess.run([python, "-m", "pytest", "-q", *TESTS, *NEED_MODEL_LIBRARIES], cwd=ROOT)
        results.append((name, tests.returncode == 0))
    for name, passed in results:
        print(f"{name}: {'passed' if passed else 'FAILED'}")
    return int(not all(passed for _, passed in results))


if __name__ == "__main__":
    sys.exit(main())
