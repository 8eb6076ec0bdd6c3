import shutil
from pathlib import Path

import pytest

from extension import build


@pytest.fixture
def folder(tmp_path):
    ignored = shutil.ignore_patterns("node_modules", "lib")
    return Path(shutil.copytree(Path(build.__file__).parent, tmp_path / "extension", ignore=ignored))


def test_the_built_files_come_from_the_source(folder):
    assert build.problem(folder) is None


@pytest.mark.parametrize(
    ("file", "complaint"),
    [("src/panel.ts", "source has changed"), ("src/new.ts", "source has changed"), ("built/static/style.js", "built")],
)
def test_an_edit_without_a_build_fails_the_check(folder, file, complaint):
    with open(folder / file, "a") as stream:
        stream.write("// edited\n")
    assert complaint in build.problem(folder)
