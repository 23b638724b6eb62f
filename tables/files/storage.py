"""Files by path, on any store, with credentials that stay fresh and errors that name the file."""

import io
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import pyarrow as pa

from eqdv.tables.common.clock import SYSTEM_CLOCK, Clock
from eqdv.tables.common.errors import Code, EqdvError, cause, corrupt
from eqdv.tables.common.memory import parallel_reads_memory
from eqdv.tables.common.redaction import redacted_cause
from eqdv.tables.common.threads import CORES, REMOTE_THREADS, in_threads
from eqdv.tables.files.grants import Access, Grant
from eqdv.tables.files.skew import ClockReading, Skew, TimedWrite, measure_skew
from eqdv.tables.files.stores.base import Listed, Store, Writable, scheme_of
from eqdv.tables.spec import limits
from eqdv.tables.spec.entries import ContentFile

__all__ = [
    "TAIL_BYTES",
    "WORTH_A_THREAD_BYTES",
    "Listed",
    "Storage",
    "is_storage_error",
    "of_other_files",
    "threads_for",
]

T = TypeVar("T")
R = TypeVar("R")

# A large file's keys are streamed, so their buffers and batches take no more than this.
_STREAMED_BYTES = 32 * limits.MIB
_KEY_BYTES = 64
# Below this size, Python's share of the work outweighs Arrow's, and threads only fight over the GIL.
WORTH_A_THREAD_BYTES = 128 * 1024
# Arrow fetches this much to find a footer. A smaller file is fetched once, whole.
TAIL_BYTES = 64 * 1024
# The first request of `read`, which is made before the file's size can be checked.
_WHOLE = range(64 * limits.MIB)


class _OfAnotherFile(Exception):
    def __init__(self, error: OSError) -> None:
        self.error = error


@contextmanager
def of_other_files() -> Iterator[None]:
    """Marks code inside a `with_file` callback that works on other files, such as a writer of the rows that were read.

    An OSError there is neither blamed on the open file nor retried, because the work may be half done.
    """
    try:
        yield
    except OSError as error:
        raise _OfAnotherFile(error) from None


def threads_for(location: str, typical_bytes: int, memory: int | None = None) -> int:
    """How many threads help with files of about this size, near `location`."""
    fitting = max(2, parallel_reads_memory(memory) // (max(typical_bytes, 0) + 1))
    if scheme_of(location) != "file":
        return min(max(CORES, REMOTE_THREADS), fitting)
    return min(CORES, fitting) if typical_bytes >= WORTH_A_THREAD_BYTES else 1


class Storage:
    """The files of one table, on whichever stores their paths name. Threads may share it.

    `renew` asks the catalog for new credentials, and calls `grant`. It runs shortly before they expire, and after
    a failed request, which is then made once more.
    """

    def __init__(self, access: Access, renew: Callable[[], object] | None = None, clock: Clock = SYSTEM_CLOCK) -> None:
        self.clock = clock
        self._renew = renew
        self._renewing = threading.Lock()
        self._grant = Grant(access, self.clock)
        # The monotonic time at which a request last succeeded or failed. The watchdog counts that as progress.
        self.answered_at = 0.0
        self._last_write: TimedWrite | None = None
        self._skew: Skew | None = None

    def grant(self, access: Access) -> None:
        if access != self._grant.access:
            self._grant = Grant(access, self.clock)

    def read(self, path: str) -> bytes:
        def whole(file: pa.NativeFile) -> bytes:
            limits.check_limit(path, "bytes", file.size(), limits.METADATA_BYTES)
            return bytes(file.read())

        return self.with_file(path, whole, first=_WHOLE)

    def read_range(self, path: str, offset: int, length: int) -> bytes:
        def part(file: pa.NativeFile) -> bytes:
            if offset < 0 or length < 0 or offset + length > file.size():
                raise corrupt(path, f"it has {file.size():,} bytes, and its manifest points past them")
            file.seek(offset)
            return bytes(file.read(length))

        return self.with_file(path, part, first=range(offset, offset + length))

    def with_file(
        self, path: str, read: Callable[[pa.NativeFile], R], size: int | None = None, *, first: range | None = None
    ) -> R:
        """Call `read` on the open file, and once more if credentials had to be renewed.

        On an object store, the first request fetches the bytes in `first`: by default the end of a file of that
        `size`. Both are hints. If they are wrong, it costs a request or two, and the file still has its true size.
        """
        if first is None:
            end = max(size or 0, TAIL_BYTES)
            first = range(end - TAIL_BYTES, end)
        span = first if 0 <= first.start < first.stop < 1 << 62 else range(TAIL_BYTES)

        def open_and_read(store: Store) -> R:
            with store.open(path, span) as file:
                return read(file)

        try:
            return self._attempt("read", path, open_and_read)
        except _OfAnotherFile as other:
            raise other.error from other.error.__cause__

    def write(self, path: str, data: bytes) -> None:
        started = ClockReading.of(self.clock)
        self._attempt("write", path, lambda store: store.write(path, data))
        self._last_write = TimedWrite(path, started, ClockReading.of(self.clock))

    @contextmanager
    def create(self, path: str) -> Iterator[io.RawIOBase]:
        """A stream for a large file, in bounded memory. The file is whole after the block, or absent if that raises.

        The bytes already sent are not kept, so the write fails if the credentials expire during it. The error is
        retryable if the catalog has new ones.
        """
        with ExitStack() as stack:
            target = self._attempt("write", path, lambda store: stack.enter_context(store.create(path)))
            failing = partial(self._failing, "write", path, self._grant)
            stream = _Stream(target, failing)
            yield stream
            if stream.failure is not None:  # A writer that ignored the failure has left a gap in the file.
                raise stream.failure
            with failing():
                stack.close()

    def list(self, prefix: str) -> Iterator[Listed]:
        """Lists the files at any depth under the folder `prefix`, in no order. Each path starts with that prefix.

        A folder that does not exist has no files. Links, and an object store's empty objects, are left out.
        """
        folder = prefix if prefix.endswith("/") else f"{prefix}/"

        def start(store: Store) -> tuple[Sequence[Listed], Iterator[Listed]]:
            listing = store.list(folder)
            return tuple(islice(listing, 1)), listing

        head, rest = self._attempt("list", folder, start)
        with self._failing("list", folder, self._grant):
            for path, size, stamp in chain(head, rest):
                yield Listed(path, size, self.clock.store_time(stamp))

    def modified_at(self, path: str) -> float | None:
        """When a file was written, in seconds since the epoch. A user's own FileIO may not tell."""
        stamp = self._attempt("read", path, lambda store: store.modified_at(path))
        return None if stamp is None else self.clock.store_time(stamp)

    def delete(self, path: str) -> bool:
        """Returns False if `s3.delete-enabled` is off, in which case the file only gets the `s3.delete.tags.*`."""
        self._attempt("delete", path, lambda store: store.delete(path))
        return self.may_delete(path)

    def may_delete(self, path: str) -> bool:
        return self._grant.may_delete(path)

    def checked_time(self, folder: str) -> float:
        """The time, in seconds since the epoch, after a comparison with the clock of the store that holds `folder`.

        The comparison is repeated once an hour. It asks for the modification time of a file that was just written
        in the folder, and writes a small file only if there is none. Raises EqdvError if the clocks are far apart.
        """
        if self._skew is None or not self._skew.measured.is_recent(self.clock):
            self._skew = self._skew_by_last_write(folder) or self._skew_by_probe(folder)
        return self.clock.time() - self._skew.correction

    def _skew_by_last_write(self, folder: str) -> Skew | None:
        write = self._last_write
        if write is None or not write.path.startswith(folder) or not write.started.is_recent(self.clock):
            return None
        try:
            modified_at = self.modified_at(write.path)
        except EqdvError:  # The file may have been deleted since.
            return None
        return measure_skew(write, modified_at)

    def _skew_by_probe(self, folder: str) -> Skew:
        path = f"{folder}{uuid.uuid4()}-m0.avro"  # Some stores accept only the names that Java gives its files.
        started = ClockReading.of(self.clock)
        self._attempt("write", path, lambda store: store.write(path, b"eqdv compares its clock with the store's."))
        write = TimedWrite(path, started, ClockReading.of(self.clock))
        try:
            return measure_skew(write, self.modified_at(path))
        finally:
            with suppress(EqdvError):  # Orphan removal finds the file later.
                self.delete(path)

    def each(
        self, work: Callable[[T], R], items: Sequence[T], location: str, size: int = 0, memory: int | None = None
    ) -> Iterator[R]:
        """Map `work` over files near `location` that hold `size` bytes in all, on as many threads as help."""
        return in_threads(work, items, threads_for(location, size // max(len(items), 1), memory))

    def each_file(
        self, work: Callable[[ContentFile], R], files: Sequence[ContentFile], memory: int | None = None
    ) -> Iterator[R]:
        # Of a Parquet file, only the key columns come into memory.
        sizes = (min(f.size, _KEY_BYTES * f.record_count) if f.format == "parquet" else f.size for f in files)
        return self.each(
            work, files, files[0].path if files else "", sum(min(size, _STREAMED_BYTES) for size in sizes), memory
        )

    def _attempt(self, verb: str, path: str, action: Callable[[Store], R]) -> R:
        grant = self._fresh_grant()
        try:
            try:
                return action(grant.store(path))
            except OSError as error:
                if isinstance(error, FileNotFoundError) or not self._renewed_since(grant):
                    raise
                return action(self._grant.store(path))
        except (OSError, NotImplementedError) as error:
            if isinstance(error, pa.ArrowException) and not isinstance(error, OSError):  # A format's reader raised it.
                raise
            raise _explain(verb, path, error) from redacted_cause(error)
        finally:
            self.answered_at = time.monotonic()

    @contextmanager
    def _failing(self, verb: str, path: str, grant: Grant) -> Iterator[None]:
        """Turns the failure of a request that cannot be repeated into an EqdvError."""
        try:
            yield
        except (OSError, NotImplementedError) as error:
            if isinstance(error, PermissionError) and self._renewed_since(grant):
                message = f"The credentials expired before eqdv could {verb} all of {path}. Run again."
                raise EqdvError(Code.STORAGE, message) from error
            raise _explain(verb, path, error) from redacted_cause(error)
        finally:
            self.answered_at = time.monotonic()

    def _fresh_grant(self) -> Grant:
        if self._renew is not None and self._grant.is_due:
            with self._renewing:
                if self._grant.is_due:
                    self._grant.postpone()
                    with suppress(EqdvError):  # The old credentials may well last until the catalog is back.
                        self._renew()
        return self._grant

    def _renewed_since(self, grant: Grant) -> bool:
        with self._renewing:
            if self._grant is grant and self._renew is not None:
                self._renew()
            return self._grant is not grant


class _Stream(io.RawIOBase):
    """The stream that `Storage.create` yields. Closing it has no effect: the end of that block finishes the file."""

    def __init__(self, target: Writable, failing: Callable[[], AbstractContextManager[None]]) -> None:
        self._target, self._failing = target, failing
        self._written = 0
        self.failure: BaseException | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        if self.failure is not None:
            raise self.failure
        copy = bytes(data)  # An upload goes on after this returns, and the caller may reuse its buffer.
        try:
            with self._failing():
                self._target.write(copy)
        except BaseException as error:
            self.failure = error
            raise
        self._written += len(copy)
        return len(copy)


def is_storage_error(error: Exception) -> bool:
    """Whether a store raised the error. Arrow raises OSError for a damaged file too, but with no error number."""
    return isinstance(error, OSError) and error.errno is not None


def _explain(verb: str, path: str, error: Exception) -> EqdvError:
    reason = cause(Exception(error.strerror) if isinstance(error, OSError) and error.strerror else error)
    if isinstance(error, NotImplementedError):
        return EqdvError(Code.UNSUPPORTED, f"eqdv cannot {verb} {path}: {reason}. Check the storage settings.")
    is_denied = isinstance(error, PermissionError)
    # S3 asks for the right to list only when the file is not there.
    is_hidden = is_denied and verb == "read" and "perform: s3:ListBucket" in str(error)
    if is_hidden or (isinstance(error, FileNotFoundError) and verb in ("read", "delete")):
        return EqdvError(Code.FILE_MISSING, f"The file {path} is missing. Restore it, and run again.")
    if is_denied:
        is_bad_key = any(code in reason for code in ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"))
        may_be_missing = verb == "read" and path.startswith("s3") and not is_bad_key
        doubt = " Without s3:ListBucket, a missing file gets this answer too." if may_be_missing else ""
        return EqdvError(
            Code.ACCESS_DENIED,
            f"Storage does not let eqdv {verb} {path} ({reason}).{doubt} "
            "Check its credentials and permissions, and run again.",
        )
    return EqdvError(Code.STORAGE, f"Could not {verb} {path}: {reason}. Check the storage, and run again.")
