"""The file that `compiler.export` writes. Nothing here runs any of its code.

    a shared library | zeros up to a page boundary | the weights | the manifest, as JSON | the footer

The dynamic loader ignores all that follows the library. The footer has the sizes of the parts, a CRC-32 of each,
the format's version, and a mark. The version and the mark are the last twelve bytes in every version.
"""

import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from compiler.records.atomic import replace_file
from compiler.records.errors import ExportError
from compiler.toolchain.isa import cpu_features, machine

VERSION = 1
MARK = b"CEXPORT\n"
PAGE = 4096

_FOOTER = struct.Struct("<4Q4I8s")
_TAIL = struct.Struct("<I8s")
_ELF = b"\x7fELF"

Bytes = bytes | memoryview


class Footer(NamedTuple):
    code_size: int
    weights_start: int
    weights_size: int
    manifest_size: int
    code_checksum: int
    weights_checksum: int
    manifest_checksum: int
    version: int = VERSION
    mark: bytes = MARK


@dataclass(frozen=True)
class Weights:
    """The weights of a file that is to be written. `pieces` can be run through more than once."""

    pieces: Callable[[], Iterable[Bytes]]
    size: int
    checksum: int


@dataclass(frozen=True)
class Contents:
    manifest: dict[str, Any]
    code: bytes
    weights: torch.Tensor  # of bytes


def checksum(pieces: Iterable[Bytes]) -> int:
    total = 0
    for piece in pieces:
        total = zlib.crc32(piece, total)
    return total


def write_export(path: Path, code: bytes, weights: Weights, manifest: dict[str, Any]) -> None:
    """A failure leaves an earlier file as it was."""
    text, start = json.dumps(manifest).encode(), len(code) + -len(code) % PAGE
    footer = Footer(len(code), start, weights.size, len(text), zlib.crc32(code), weights.checksum, zlib.crc32(text))

    def pieces() -> Iterator[Bytes]:
        yield code.ljust(start, b"\0")
        yield from weights.pieces()
        yield text + _FOOTER.pack(*footer)

    try:
        replace_file(path.resolve(), pieces())
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror or error}") from error


def read_export(path: Path) -> Contents:
    """The parts of a whole, undamaged file that this process can run."""
    with path.open("rb") as file:
        footer = _read_footer(file, path)
        file.seek(footer.weights_start + footer.weights_size)
        text = file.read(footer.manifest_size)
        _verify(text, footer.manifest_checksum, path, "manifest")
        manifest = json.loads(text)
        _check_machine(manifest, path)
        file.seek(0)
        code = file.read(footer.code_size)
        _verify(code, footer.code_checksum, path, "code")
        # They are read, not mapped, so that a model survives whatever happens to its file.
        weights = torch.empty(footer.weights_size, dtype=torch.uint8, device="cpu")
        file.seek(footer.weights_start)
        file.readinto(weights.numpy().data)
        _verify(weights.numpy().data, footer.weights_checksum, path, "weights")
    return Contents(manifest, code, weights)


def _read_footer(file: BinaryIO, path: Path) -> Footer:
    start, size = file.read(len(_ELF)), file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _FOOTER.size))
    ending = file.read()
    if len(ending) < _FOOTER.size or not ending.endswith(MARK):
        if _ELF.startswith(start):
            raise ExportError(f"{path} is truncated or stripped, or is a library that compiler.export did not write")
        raise ExportError(f"{path} is not a model that compiler.export wrote")
    version, _ = _TAIL.unpack(ending[-_TAIL.size :])
    if version > VERSION:
        raise ExportError(
            f"{path} is in format version {version}, which is newer than the version {VERSION} that this release "
            "reads; upgrade compile-explorer, or export the model again"
        )
    footer = Footer(*_FOOTER.unpack(ending))
    promised = footer.weights_start + footer.weights_size + footer.manifest_size + _FOOTER.size
    if promised != size or footer.code_size > footer.weights_start or version == 0:
        raise ExportError(f"{path} is truncated or damaged: it has {size:,} bytes, and its footer says {promised:,}")
    return footer


def _verify(part: Bytes, expected: int, path: Path, name: str) -> None:
    if zlib.crc32(part) != expected:
        raise ExportError(f"{path} is damaged: the checksum of its {name} is wrong")


def _check_machine(manifest: dict[str, Any], path: Path) -> None:
    # The CPU and the CUDA builds of one release have the same CPU ops, so the part after "+" may differ.
    if manifest["torch"].partition("+")[0] != str(torch.__version__).partition("+")[0]:
        raise ExportError(
            f"{path} was exported for torch {manifest['torch']}, but this is torch {torch.__version__}; "
            "install that version, or export the model again"
        )
    cpu = manifest["cpu"]
    if cpu["machine"] != machine():
        raise ExportError(f"{path} was exported for {cpu['machine']} CPUs, but this machine is {machine()}")
    if missing := sorted(set(cpu["features"]) - cpu_features()):
        raise ExportError(
            f"{path} was exported for cpu={cpu['name']!r}, and this CPU lacks the features {', '.join(missing)}; "
            "export the model again for an older CPU, with cpu='avx2' or cpu='generic'"
        )
