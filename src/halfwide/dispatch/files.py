"""Versioned JSON files: reading them strictly, and replacing them atomically."""

import json
import os
import tempfile
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any


def read(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Return a file's document. A `ValueError` names the file and the cause."""
    try:
        document = json.loads(path.read_bytes())  # given bytes, it minds a BOM and UTF-16 by itself
    except OSError as error:
        raise ValueError(f"{path} can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != kind:
        raise ValueError(f'{path} does not have "format": "{kind}"')
    if document.get("version") != version:
        raise ValueError(f"{path} has version {document.get('version')!r}, and this halfwide reads version {version}")
    return document


def locked(path: Path, seconds: float) -> AbstractContextManager[Any]:
    """Hold this to read a file and replace it, so that no other process's write is lost. It makes the file's folder."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path.resolve()}.lock", timeout=seconds)


def write(path: Path, kind: str, version: int, contents: dict[str, Any]) -> None:
    """A reader sees the old file or the new one, whole, even if this process dies."""
    path = path.resolve()  # a link keeps pointing at its file
    text = json.dumps({"format": kind, "version": version, **contents}, indent=1) + "\n"
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        for tries_left in reversed(range(20)):
            try:
                os.replace(draft, path)
                return
            except PermissionError:  # Windows refuses for as long as a reader has the file open
                if not tries_left:
                    raise
                time.sleep(0.05)
