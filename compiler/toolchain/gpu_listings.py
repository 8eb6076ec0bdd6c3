"""Maps a kernel's listings to the user's lines, with a comment wherever the line changes.

Each listing says which line of the Triton source an instruction came from. A helper that was inlined counts as
the line of the kernel that called it. The comments are valid in each language, so PTX still assembles.
"""

import re
from collections.abc import Iterator, Mapping

_QUOTED_LINE = re.compile(r'"[^"]*\.triton\.py"(?::|, line )(\d+)')
_BARE_LINE = re.compile(r"\.triton\.py:(\d+)")
_ALIAS = re.compile(r"#loc\d*")
_DEFINITION = re.compile(r"^(#loc\d*) = (.*)$", re.MULTILINE)


def annotated(form: str, listing: str, places: Mapping[int, str]) -> str:
    """`places` has a comment for lines of the kernel's body."""
    lines = listing.splitlines()
    sources = _mlir_sources(listing, lines) if form in ("ttir", "ttgir") else map(_marked_sources, lines)
    marker, text, current = ";" if form == "amdgcn" else "//", [], None
    for line, numbers in zip(lines, sources):
        place = next((places[number] for number in numbers if number in places), current)
        if place != current and place is not None:
            indent = line[: len(line) - len(line.lstrip())]
            text.append(f"{indent}{marker} {place.encode('ascii', 'replace').decode() if form == 'ptx' else place}")
        if not line.lstrip().startswith("//##"):  # these would be half of the SASS
            text.append(line)
        current = place
    return "\n".join(text) + "\n"


def _marked_sources(line: str) -> list[int]:
    """PTX and AMDGCN have `.loc` directives that end with the chain of callers. SASS has comments."""
    if line.lstrip().startswith((".loc", "//##")):
        return [int(number) for number in _QUOTED_LINE.findall(line) + _BARE_LINE.findall(line)]
    return []


def _mlir_sources(listing: str, lines: list[str]) -> Iterator[list[int]]:
    """An operation ends with the alias of its location, which is defined in terms of further aliases."""
    definitions = dict(_DEFINITION.findall(listing))

    def numbers(text: str) -> list[int]:
        own = [int(number) for number in _QUOTED_LINE.findall(text)]
        return own + [number for alias in _ALIAS.findall(text) for number in numbers(definitions.get(alias, ""))]

    return ([] if line.startswith("#") else numbers(line) for line in lines)
