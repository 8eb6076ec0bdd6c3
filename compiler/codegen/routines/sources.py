"""The self-contained C++ source of each routine, put together from its headers."""

import functools
import re
from pathlib import Path

_FOLDERS = (Path(__file__).parent / "include", Path(__file__).parent.parent / "cpp" / "include")
_NEEDS = re.compile(r"^// Needs: (.*)$", re.MULTILINE)


@functools.cache
def routine_source(*names: str) -> str:
    """The source that defines each `ce_<name>`. Each header's "Needs:" line lists the headers to put before it."""
    texts: dict[str, str] = {}

    def add(header: str) -> None:
        if header not in texts:
            text = next(folder / header for folder in _FOLDERS if (folder / header).exists()).read_text()
            for needed in " ".join(_NEEDS.findall(text)).split():
                add(needed)
            texts[header] = text

    for name in names:
        add(f"{name}.h")
    return "\n".join(texts.values())
