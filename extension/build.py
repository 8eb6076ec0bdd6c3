"""Builds the extension into built/, which is committed so that installing needs no Node.

`--check` builds nothing, and fails unless built/ is what the last build made from the source as it is now.
"""

import hashlib
import json
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

SOURCES = ("package.json", "package-lock.json", "tsconfig.json", "src/**/*", "style/**/*")
RECORD = "hashes.json"


def digest(folder: Path, patterns: tuple[str, ...]) -> str:
    """Of the files' names and contents. Line ends do not count, since git may change them."""
    whole = hashlib.sha256()
    for name in sorted(path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)):
        if (folder / name).is_file():
            content = (folder / name).read_bytes().replace(b"\r\n", b"\n")
            whole.update(name.encode() + hashlib.sha256(content).digest())
    return whole.hexdigest()


def hashes(folder: Path) -> dict[str, str]:
    return {"source": digest(folder, SOURCES), "built": digest(folder, ("built/**/*",))}


def problem(folder: Path) -> str | None:
    recorded, actual = json.loads((folder / RECORD).read_text()), hashes(folder)
    if recorded["source"] != actual["source"]:
        return "the extension's source has changed since it was built; run `make extension`"
    if recorded["built"] != actual["built"]:
        return "extension/built is not what the last build made; run `make extension`"
    return None


def build(folder: Path) -> None:
    if not (npm := shutil.which("npm")):
        sys.exit("Building the extension needs Node.js and npm.")
    if not (folder / "node_modules").exists():
        subprocess.run([npm, "ci", "--no-audit", "--no-fund"], cwd=folder, check=True)
    shutil.rmtree(folder / "lib", ignore_errors=True)
    subprocess.run([npm, "run", "build"], cwd=folder, check=True)
    core = resources.files("jupyterlab") / "staging" / "package.json"
    builder = Path(sys.executable).with_name("jupyter-builder")
    subprocess.run([builder, "build", f"--core-package-file={core}", "."], cwd=folder, check=True)
    (folder / RECORD).write_text(json.dumps(hashes(folder), indent=2) + "\n")


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    if sys.argv[1:] == ["--check"]:
        sys.exit(problem(here))
    build(here)
