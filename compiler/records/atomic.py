"""Writing a file so that a reader finds the old contents or the new, never a part."""

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from compiler.records.errors import ReportError


def write_atomically(path: str | os.PathLike[str], text: str) -> Path:
    """Write `text` as UTF-8, making the folder if need be. A failure leaves an earlier file as it was."""
    asked = Path(path).expanduser()
    data = text.encode("utf-8", errors="backslashreplace")
    try:
        if asked.exists() and not asked.is_file():
            asked.write_bytes(data)  # a pipe or a device must not be replaced; a folder raises here
        else:
            replace_file(asked.resolve(), [data])
    except OSError as error:
        raise ReportError(f"cannot write {asked}: {error.strerror or error}") from error
    return asked


def replace_file(target: Path, pieces: Iterable[bytes | memoryview]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
