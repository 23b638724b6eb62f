"""The temporary folder in which a local stream keeps its index, if it is given no location."""

import logging
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from eqdv.tables.common.digests import digest
from eqdv.tables.common.locks import lock_file
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.table import Table

_PREFIX = "eqdv-index-"
# Marks a folder as private. Its owner holds a lock on it, which ends with the process however that ends.
_LOCK = "eqdv-private.lock"

_folders: "weakref.WeakKeyDictionary[object, str | None]" = weakref.WeakKeyDictionary()
_creating = threading.RLock()
_log = logging.getLogger(__name__)


def private_folder(owner: object, within: object = None, label: str = "") -> str | None:
    """A folder that is removed when `owner` is garbage collected, or the process ends. None if none can be made.

    Each lock takes a file descriptor. So tables have their folders `within` the locked folder of their connection.
    """
    with _creating:
        if owner not in _folders:
            try:
                is_nested = within is not None
                _folders[owner] = _create_in(private_folder(within), owner, label) if is_nested else _create(owner)
            except OSError as error:
                _log.warning("The stream keeps no index. Set TMPDIR or --index-location: %s", error)
                _folders[owner] = None
        return _folders[owner]


def label_of(table: Table, metadata: Metadata) -> str:
    """The start of the name of a table's private folder. A UUID would not do, since a table can state another's."""
    return f"{digest((table.catalog_table.identifier, metadata.table_location)):016x}-"


def private_folders_labelled(label: str) -> list[str]:
    """The folders with this label, of any process on this machine."""
    try:
        return list(map(str, Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{label}*")))
    except FileNotFoundError:  # A stream has ended and removed its folder during the search.
        return private_folders_labelled(label)


def _create_in(parent: str | None, owner: object, label: str) -> str | None:
    if parent is None:
        return None
    folder = tempfile.mkdtemp(prefix=label, dir=parent)
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return folder


def _create(owner: object) -> str:
    stack = ExitStack()
    folder = stack.enter_context(temporary_folder(_PREFIX))
    weakref.finalize(owner, stack.close)
    return folder


@contextmanager
def temporary_folder(prefix: str) -> Iterator[str]:
    """A folder that is removed after the block, and also if the process is killed."""
    _remove_those_of_killed_runs(prefix)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True))
        # The file gets its name only once it is locked.
        # Where files cannot be locked, the folder is never taken for abandoned.
        unnamed = Path(folder, "lock")
        lock = stack.enter_context(unnamed.open("w"))
        with suppress(OSError):
            lock_file(lock)
            unnamed.rename(unnamed.with_name(_LOCK))
        with suppress(OSError):
            stack.enter_context(_remover(folder))
        yield folder


def _remove_those_of_killed_runs(prefix: str) -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{prefix}*/{_LOCK}"):
        with suppress(OSError), path.open("r+") as lock:
            lock_file(lock)
            shutil.rmtree(path.parent)


def _remover(folder: str) -> "subprocess.Popen[bytes]":
    """Starts a shell that removes the folder once its input is closed, as it is when this process is killed.

    If the shell is missing or is killed too, the next run removes the folder.
    """
    script = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"'
    return subprocess.Popen(
        ["sh", "-c", script, "eqdv-remover", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
