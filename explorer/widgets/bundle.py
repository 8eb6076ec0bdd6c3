"""The views' ES modules as one script, with no build step: a widget or a page cannot load files beside it.

The modules keep to what this understands: `import { names } from "./file.js"`, and `export` before a declaration.
"""

import base64
import functools
import gzip
import re
from pathlib import Path

FOLDER = Path(__file__).parent

_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+\.js)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async function|function|class|const) (\w+))", re.MULTILINE)


def script(entry: str) -> str:
    """Statements that leave each module's exports in `modules[its file name]`."""
    linked: dict[str, str] = {}

    def link(name: str) -> None:
        source = (FOLDER / name).read_text(encoding="utf-8")
        for _, imported in _IMPORT.findall(source):
            if imported not in linked:
                link(imported)
        exports = ", ".join(export for _, export in _EXPORT.findall(source))
        body = _EXPORT.sub(r"\1", _IMPORT.sub(r'const \1 = modules["\2"];', source))
        linked[name] = f'modules["{name}"] = (() => {{\n{body}return {{ {exports} }};\n}})();\n'

    link(entry)
    return '"use strict";\nconst modules = {};\n' + "".join(linked.values())


def style() -> str:
    """The theme comes first, so that a view's rules win over it."""
    sheets = sorted(FOLDER.glob("*.css"), key=lambda path: (path.name != "app.css", path.name))
    return "".join(path.read_text(encoding="utf-8") for path in sheets)


@functools.cache
def plotly_script() -> str:
    """plotly.js from the installed plotly package, gzipped and in base64. It is 5 MB, so no notebook keeps it."""
    from plotly.offline import get_plotlyjs

    return base64.b64encode(gzip.compress(get_plotlyjs().encode(), compresslevel=6, mtime=0)).decode()
