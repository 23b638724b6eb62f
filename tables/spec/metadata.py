"""Table metadata, kept as the JSON it came in so that a commit loses nothing that we don't understand."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

from eqdv.tables.common.errors import Code, EqdvError, cause, corrupt
from eqdv.tables.common.text import did_you_mean
from eqdv.tables.spec.documents import decode_document
from eqdv.tables.spec.paged_arrays import Page, PagedArray
from eqdv.tables.spec.snapshot_records import SnapshotRecords

Json = dict[str, Any]
T = TypeVar("T")
Label = TypeVar("Label", bound=Hashable)

MAIN = "main"
NEWEST_FORMAT_VERSION = 3
_FIRST_PARTITION_FIELD_ID = 1000
# What valid JSON of another shape raises.
_MALFORMED = (AttributeError, KeyError, OverflowError, TypeError, ValueError)


class Snapshot(NamedTuple):
    id: int
    sequence_number: int
    timestamp_ms: int
    manifest_list: str | None
    summary: dict[str, str]

    @classmethod
    def of(cls, record: Json) -> "Snapshot":
        if record.get("key-id") is not None:
            raise encrypted(record["manifest-list"])
        return cls(
            record["snapshot-id"],
            record.get("sequence-number", 0),
            record["timestamp-ms"],
            record.get("manifest-list"),
            summary if isinstance(summary := record.get("summary"), dict) else {},
        )


class Metadata:
    """One version of a table's metadata.

    In `json`, the fields `snapshots` and `snapshot-log` may be `PagedArray`s, so only `encode_document` can write it.
    """

    def __init__(self, document: Json, location: str, full_name: tuple[str, ...] = ()) -> None:
        self.json = document
        self.location = location
        # The catalog's name and the table's identifier, if it came from a catalog.
        self.full_name = full_name
        try:
            self.format_version = int(document["format-version"])
            self._refuse_newer_format()
            self.table_location: str = document["location"]
            self.properties: dict[str, str] = document.get("properties") or {}
            self.schemas: list[Json] = document.get("schemas") or [{"schema-id": 0, **document["schema"]}]
            self.snapshots = SnapshotRecords(PagedArray.of(document.get("snapshots")))
            self.last_sequence_number: int = document.get("last-sequence-number", 0)
        except _MALFORMED as error:
            raise _not_metadata(location, error) from error
        self.uuid: str | None = document.get("table-uuid")

    @classmethod
    def parse(cls, data: bytes, location: str, full_name: tuple[str, ...] = ()) -> "Metadata":
        return cls(decode_document(data, location), location, full_name).checked()

    def checked(self) -> "Metadata":
        """Validate a document that comes from a file or a catalog."""
        try:
            self._check_shape()
        except _MALFORMED as error:
            raise _not_metadata(self.location, error) from error
        return self

    def _refuse_newer_format(self) -> None:
        if self.format_version > NEWEST_FORMAT_VERSION:
            raise EqdvError(
                Code.UNSUPPORTED,
                f"The table at {self.location} has format version {self.format_version}, and eqdv knows "
                f"versions up to {NEWEST_FORMAT_VERSION}. Use a release of eqdv that supports it.",
            )

    def _check_shape(self) -> None:
        if self.format_version < 1 or not isinstance(self.properties, dict):
            raise ValueError("its format version or its properties are wrong")
        if not all(isinstance(schema["fields"], list) for schema in self.schemas):
            raise ValueError("a schema has no fields")
        if not all(isinstance(field["transform"], str) for spec in self.specs.values() for field in spec):
            raise ValueError("a partition field has no transform")
        if not all(ref["type"] and isinstance(ref["snapshot-id"], int) for ref in self.refs.values()):
            raise ValueError("a branch or tag names no snapshot")
        # A commit would then give its deletes a number older than the rows that they remove.
        if self.snapshots and max(self.snapshots.sequence_numbers()) > self.last_sequence_number:
            raise ValueError("a snapshot is newer than its last-sequence-number")

    @cached_property
    def schema(self) -> Json:
        current = self.json.get("current-schema-id")
        return next((s for s in self.schemas if s.get("schema-id") == current), self.schemas[-1])

    @cached_property
    def specs(self) -> dict[int, list[Json]]:
        """The fields of each partition spec. Version 1 may leave out their ids, which count from 1000."""
        specs = self.json.get("partition-specs") or [{"spec-id": 0, "fields": self.json["partition-spec"]}]
        return {
            spec["spec-id"]: [
                {"field-id": _FIRST_PARTITION_FIELD_ID + i, **field} for i, field in enumerate(spec["fields"])
            ]
            for spec in specs
        }

    @cached_property
    def refs(self) -> dict[str, Json]:
        refs: dict[str, Json] = dict(self.json.get("refs") or {})
        current = self.json.get("current-snapshot-id")
        if MAIN not in refs and current not in (None, -1):
            refs[MAIN] = {"snapshot-id": current, "type": "branch"}
        return refs

    @cached_property
    def snapshot_log(self) -> PagedArray:
        """The entries that say when each snapshot became the head of main, oldest first."""
        return PagedArray.of(self.json.get("snapshot-log"))

    def snapshot(self, snapshot_id: int | None) -> Snapshot | None:
        record = None if snapshot_id is None else self.snapshots.get(snapshot_id)
        return None if record is None else Snapshot.of(record)

    def labelled(self, label: Callable[[Snapshot], Label]) -> dict[int, Label]:
        """The result of `label` for each snapshot, by id, leaving out the results that are empty or false.

        This is the way to ask about every snapshot's summary. `label` must be a module-level function with few
        distinct results. They are remembered, so a later version of the metadata costs only its new snapshots.
        """
        return self.snapshots.labels(_page_labeller(label))

    def first_labelled(self, label: Callable[[Snapshot], object], ids: Iterable[int]) -> Snapshot | None:
        """The first of these snapshots that `labelled` would list. Snapshots far after it are not decoded."""
        return self.snapshot(next(filter(self.snapshots.label_finder(_page_labeller(label)), ids), None))

    @property
    def commit_timeout(self) -> float:
        """How long a commit may be retried, in seconds."""
        return self.setting("commit.retry.total-timeout-ms", int, 30 * 60 * 1000) / 1000

    @property
    def next_sequence_number(self) -> int:
        return self.last_sequence_number + 1

    def ref_id(self, name: str) -> int | None:
        """The snapshot that a branch or tag names, if it exists."""
        return self.refs[name]["snapshot-id"] if name in self.refs else None

    def head(self, branch: str) -> Snapshot | None:
        """The newest snapshot of a branch, or None for the main branch of an empty table."""
        ref = self.refs.get(branch)
        if ref is None and branch == MAIN:
            return None
        if ref is None:
            branches = [name for name, other in self.refs.items() if other["type"] == "branch"]
            hint = did_you_mean(branch, branches) or f" Its branches are: {', '.join(branches or [MAIN])}."
            raise EqdvError(Code.BRANCH_NOT_FOUND, f"The table has no branch named {branch}.{hint}")
        if ref["type"] != "branch":
            raise EqdvError(Code.BRANCH_NOT_FOUND, f"{branch} is a tag, which takes no commits. Name a branch.")
        head = self.snapshot(ref["snapshot-id"])
        if head is None:
            raise corrupt(self.location, f"branch {branch} names a snapshot that it does not list")
        return head

    def setting(self, key: str, parse: Callable[[str], T], default: T) -> T:
        """A table property, parsed."""
        if key not in self.properties:
            return default
        try:
            return parse(self.properties[key])
        except ValueError as error:
            raise EqdvError(
                Code.CONFIGURATION, f"The table property {key} is wrong: {error}. Correct it, and run again."
            ) from error


@cache
def _page_labeller(label: Callable[[Snapshot], Any]) -> Callable[[Page], tuple[Any, ...]]:
    def label_page(page: Page) -> tuple[Any, ...]:
        distinct: dict[Any, Any] = {}
        labels = tuple(distinct.setdefault(result, result) for result in map(label, map(Snapshot.of, page.items())))
        return labels if any(distinct) else ()

    return label_page


def _not_metadata(location: str, error: Exception) -> EqdvError:
    problem = f"it lacks {error}" if isinstance(error, KeyError) else cause(error)
    return corrupt(location, f"it is not Iceberg table metadata ({problem})")


def encrypted(path: str) -> EqdvError:
    return EqdvError(
        Code.UNSUPPORTED,
        f"The table is encrypted ({path}), and eqdv holds no keys. Compact it with an engine that does.",
    )
