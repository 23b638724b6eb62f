"""Files written for a commit that has not landed yet."""

import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import pyarrow as pa

from eqdv.tables.files.deletion import discard
from eqdv.tables.files.storage import Storage

T = TypeVar("T")
R = TypeVar("R")

_COPIED_AT_ONCE_BYTES = 8 << 20


class Drafts:
    """Remembers each file, so that a later attempt can reuse it and the unused ones can be deleted."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._prefix = uuid.uuid4()
        self._serial = count()
        self._paths: list[str] = []
        self._made: dict[Hashable, Any] = {}
        self._held_back: list[tuple[str, bytes]] | None = None

    def fresh_name(self) -> str:
        return f"{self._prefix}-{next(self._serial):05d}"

    def write(self, path: str, data: bytes) -> None:
        self._paths.append(path)  # First, since a failed write may leave part of a file.
        if self._held_back is None:
            self._storage.write(path, data)
        else:
            self._held_back.append((path, data))

    def copy(self, source: str, path: str) -> None:
        """Writes a copy of a file of any size, a part at a time."""

        def copy_from(file: pa.NativeFile) -> None:
            with self._storage.create(path) as target:
                while part := file.read(_COPIED_AT_ONCE_BYTES):
                    target.write(part)

        self._paths.append(path)
        self._storage.with_file(source, copy_from, first=range(_COPIED_AT_ONCE_BYTES))

    @contextmanager
    def writing_together(self) -> Iterator[None]:
        """Holds back the block's writes, and makes them side by side at its end. The block must not read them."""
        files: list[tuple[str, bytes]] = []
        self._held_back = files
        try:
            yield
        finally:
            self._held_back = None
        if files:
            self.each(lambda file: self._storage.write(*file), files, files[0][0])

    def each(self, write: Callable[[T], R], items: Sequence[T], location: str) -> list[R]:
        """Side by side, where the store at `location` makes that pay."""
        return list(self._storage.each(write, items, location))

    def adopt(self, paths: Iterable[str]) -> None:
        self._paths.extend(paths)

    def inherit(self, paths: Sequence[str]) -> None:
        """Adopt files that nobody else can commit. It `has` each until it forgets."""
        self.adopt(paths)
        self._made |= dict.fromkeys(paths)

    def forget(self) -> None:
        """Reuse nothing that has been written so far."""
        self._made.clear()

    def has(self, key: Hashable) -> bool:
        return key in self._made

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`key` must name all that the result depends on."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def discard(self, keep: Set[str]) -> None:
        """Never raises: it runs after the swap, and a leftover file is harmless."""
        discard(self._storage, (path for path in self._paths if path not in keep))
