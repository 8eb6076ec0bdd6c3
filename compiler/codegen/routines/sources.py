"""The self-contained C++ source of each routine, put together from its headers."""

import functools
import re
from pathlib import Path

_FOLDERS = (Path(__file__).parent / "include", Path(__file__).parent.parent / "cpp" / "include")
_NEEDS = re.compile(r"^// Needs: (.*)$", re.MULTILINE)
_FOR_ONE_ELEMENT = re.compile(r"(\w+)_(b?float\d+|int8)")
_INSTANCE = r'extern "C" int ce_\g<0>(const void* words) { return ce::\1<ce::\2>(words); }'


@functools.cache
def routine_source(*names: str) -> str:
    """The source that defines each `ce_<name>`. Each header's "Needs:" line lists the headers to put before it.

    A name that ends with an element type is that instance of its header's template.
    """
    texts: dict[str, str] = {}

    def add(header: str) -> None:
        if header not in texts:
            text = next(folder / header for folder in _FOLDERS if (folder / header).exists()).read_text()
            for needed in " ".join(_NEEDS.findall(text)).split():
                add(needed)
            texts[header] = text

    for name in names:
        if instance := _FOR_ONE_ELEMENT.fullmatch(name):
            add(f"{instance[1]}.h")
            texts[name] = instance.expand(_INSTANCE)
        else:
            add(f"{name}.h")
    return "\n".join(texts.values())
