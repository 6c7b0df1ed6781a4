"""Writing that cannot destroy what was there: a draft is written whole, and then takes the place by renaming."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def aside(path: Path, suffix: str) -> Path:
    """The path of a hidden file beside `path`."""
    return path.with_name(f".{path.name}.{suffix}")


def nearest_existing(path: Path) -> Path:
    """The path itself, or the nearest one above it that exists."""
    return next(one for one in (path, *path.absolute().parents) if one.exists())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def apply_umask(path: Path) -> None:
    """Gives a file, or those in a folder, the mode of any new file there. Safetensors writes for the owner alone."""
    with _temporary(aside(path, "mode")) as probe:  # to read the umask is to change it, for all threads
        probe.touch()
        mode = probe.stat().st_mode
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        if file.stat().st_mode != mode:  # some mounts give all files one mode, and refuse to set any
            file.chmod(mode)


def _finish(draft: Path) -> None:
    apply_umask(draft)
    for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


def _move(draft: Path, path: Path) -> None:
    old = aside(path, "old")
    if path.exists() and (draft.is_dir() or path.is_dir()):  # a folder cannot be replaced in one step
        remove(old)
        path.rename(old)
    draft.replace(path)
    remove(old)


def recover(path: Path) -> None:
    """Puts back the old `path`, if a replacement was interrupted between its two renames."""
    if not path.exists() and aside(path, "old").exists():
        aside(path, "old").rename(path)


@contextmanager
def _temporary(draft: Path) -> Iterator[Path]:
    remove(draft)
    try:
        yield draft
    finally:
        remove(draft)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the name under which to write a file or a folder. It becomes `path` if the block ends well."""
    with _temporary(aside(path, "partial")) as draft:
        yield draft
        _finish(draft)
        _move(draft, path)


@contextmanager
def updating(folder: Path, outdated: str | None) -> Iterator[Path]:
    """Gives an empty folder, whose files then move into `folder`. There, other names that match `outdated` go."""
    with _temporary(folder / ".partial") as draft:
        draft.mkdir(parents=True)
        yield draft
        _finish(draft)
        names = os.listdir(draft)
        for name in names:
            _move(draft / name, folder / name)
        for name in os.listdir(folder):
            if outdated and name not in names and re.fullmatch(outdated, name):
                remove(folder / name)


def append(path: Path, text: str) -> None:
    """Appends all of the text to a file, or none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError:
        if path.is_file():
            os.truncate(path, size)
        raise


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return json.loads(path.read_bytes()) if path.is_file() else {}
