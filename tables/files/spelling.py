"""Comparing paths, given that one file has many spellings.

There are two kinds of comparison, and each errs towards keeping a file. The loose ones answer "might these be the
same?", for what a table needs. The strict ones answer "is it certainly in there?", for where eqdv may delete.
"""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import unquote

# The path is the only part that s3, s3a and s3n, an access point's alias and a name node's port all leave alone.
_SCHEME_AND_AUTHORITY = re.compile(r"[a-zA-Z][\w+.-]*:(//[^/]*|(?=/))")
_SAME_SCHEMES = {"s3a": "s3", "s3n": "s3", "gcs": "gs", "abfs": "abfss", "wasb": "wasbs"}
# Linux follows no longer chain of symbolic links.
_MOST_LINKS = 40


def canonical_path(location: str) -> str:
    """A loose spelling: two different files may have the same one."""
    folder, _, name = location.rpartition("/")
    return f"{_canonical_folder(folder + '/')}/{_decoded(name)}"


def canonical_name(location: str) -> str:
    """The loose spelling of the last part alone, which not even a mount point or a move of the table changes."""
    return _decoded(location).rpartition("/")[2]


def is_within(location: str, folder: str) -> bool:
    """Whether a location may be a folder or lie below it. Case and scheme are ignored, but the bucket is not."""
    return canonical_folder(location).startswith(canonical_folder(folder))


@lru_cache(maxsize=4096)
def canonical_folder(folder: str) -> str:
    """The loose spelling that `is_within` compares. It ends with a slash."""
    return f"{_bucket(folder)}{_canonical_folder(folder + '/')}/"


def resolved_folder(folder: str) -> str | None:
    """The strict spelling of a folder, with symbolic links followed. It ends with a slash.

    The result is None for an empty path, and for one with `.` or `..`, on whose meaning stores disagree.
    """
    if not folder or "\0" in folder or {".", ".."}.intersection(unquote(folder).replace("\\", "/").split("/")):
        return None
    prefix = _SCHEME_AND_AUTHORITY.match(folder)
    if prefix is None or folder.startswith("file:"):
        return os.path.realpath(_local_path(folder)).rstrip("/") + "/"
    scheme = folder.partition(":")[0].lower()
    path = "".join(f"{part}/" for part in folder[prefix.end() :].split("/") if part)
    return f"{_SAME_SCHEMES.get(scheme, scheme)}:{prefix[1]}/{path}"


def is_inside(path: str, folder: str) -> bool:
    """Whether a file certainly lies below a folder. A symbolic link lies where it is, and not where it leads."""
    inner, outer = resolved_folder(folder_of(path)), resolved_folder(folder)
    return inner is not None and outer is not None and inner.startswith(outer)


def folder_of(path: str) -> str:
    """The folder that holds a file, with its last slash. It is empty if the path does not plainly name a file."""
    folder, slash, name = path.rpartition("/")
    return "" if name in ("", ".", "..") else folder + slash


def with_link_targets(location: str) -> Iterator[str]:
    """A location and, if it is a symbolic link on this machine, every path that reading it goes through."""
    yield location
    if not location.startswith(("/", "file:")):
        return
    path = _local_path(location)
    for _ in range(_MOST_LINKS):
        try:
            target = os.readlink(path)
        except (OSError, ValueError):
            return
        yield (path := os.path.join(os.path.dirname(path), target))


def _local_path(location: str) -> str:
    return location.removeprefix("file:").removeprefix("//") if location.startswith("file:/") else location


@lru_cache(maxsize=4096)
def _canonical_folder(folder: str) -> str:
    prefix = _SCHEME_AND_AUTHORITY.match(folder)
    path = folder[prefix.end() :] if prefix else folder
    if (prefix is None or folder.startswith("file:")) and "\0" not in path:
        path = os.path.realpath(path)
    return posixpath.normpath("/" + _decoded(path).lstrip("/")).rstrip("/")


def _bucket(location: str) -> str:
    prefix = _SCHEME_AND_AUTHORITY.match(location)
    return prefix[1].casefold() if prefix and not location.startswith("file:") else ""


def _decoded(text: str) -> str:
    while "%" in text and (plain := unquote(text)) != text:
        text = plain
    return text.replace("+", " ").casefold()
