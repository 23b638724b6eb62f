"""What a reader asks of the change feed, and the tasks that answer it. Both can be sent to a Beam worker."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from eqdv.tables.commits.snapshots import Operation
from eqdv.tables.common.batching import batches_within
from eqdv.tables.common.errors import Code, EqdvError, WrongArgument
from eqdv.tables.common.text import did_you_mean, some_of
from eqdv.tables.settings import Settings
from eqdv.tables.spec.columns import field_paths
from eqdv.tables.spec.limits import MIB
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.table import Table
from eqdv.transforms.changes.commits import FeedCommit, Point, commit_range
from eqdv.transforms.changes.feed import ChangeFeed, FeedSettings

# A task has at most this many commits, which add about this many bytes at most. A larger append is split by file.
_COMMITS_PER_TASK = 64
_BYTES_PER_TASK = 128 * MIB
# Each share lists all the commit's files, so their number is limited.
_MOST_SHARES = 1024


class FeedTask(NamedTuple):
    """Some commits to read, in one schema."""

    commits: list[FeedCommit]
    settings: FeedSettings
    schema_id: int | None

    def open(self, table: Table, metadata: Metadata) -> ChangeFeed:
        return ChangeFeed(table, _with_schema(metadata, self.schema_id), self.settings)

    def split(self) -> Iterator["FeedTask"]:
        """Tasks that workers can read independently, and that together give the same events."""
        if self.settings.net and len(self.commits) > 1:
            yield self
            return
        for commits in _groups(self.commits):
            shares = _shares_of(commits[0]) if len(commits) == 1 else 1
            for share in range(shares):
                yield self._replace(commits=commits, settings=replace(self.settings, file_share=(share, shares)))


@dataclass(frozen=True, kw_only=True)
class FeedRequest:
    settings: Settings
    start: Point | None
    end: Point | None
    key: list[str]
    columns: list[str]
    net: bool

    def plan(self, table: Table, metadata: Metadata) -> tuple[FeedTask, int | None]:
        """The whole feed as one task, and the id of the snapshot to resume from."""
        settings = self.settings.location_for(metadata)
        commits, newest = commit_range(table.history(metadata), settings.target, self.start, self.end)
        # As in time travel, a past snapshot is read with the schema that it was written with.
        if self.end is not None and newest:
            metadata = _with_schema(metadata, metadata.snapshots[newest.id].get("schema-id"))
        paths = list(field_paths(metadata.schema))
        top_level = {path[0]["name"]: path[0]["id"] for path in paths}
        primitive = {
            ".".join(f["name"] for f in path): path[-1]["id"] for path in paths if isinstance(path[-1]["type"], str)
        }
        feed_settings = FeedSettings(
            column_ids=_field_ids(self.columns, top_level, "top-level column"),
            key_ids=_field_ids(self.key, primitive, "primitive column"),
            net=self.net,
            index_location=settings.index_location,
            memory_limit=settings.memory_limit,
        )
        return FeedTask(commits, feed_settings, metadata.schema.get("schema-id")), newest.id if newest else None


def _groups(commits: Iterable[FeedCommit]) -> Iterator[list[FeedCommit]]:
    """Consecutive commits. The more a group has, the fewer passes over the data files their equality deletes take."""
    return batches_within(commits, lambda commit: _added(commit, "files-size"), _BYTES_PER_TASK, _COMMITS_PER_TASK)


def _shares_of(commit: FeedCommit) -> int:
    if commit.parent and commit.snapshot.summary.get("operation") != Operation.APPEND:
        return 1
    by_size = _added(commit, "files-size") // _BYTES_PER_TASK + 1
    return min(by_size, max(_added(commit, "data-files"), 1), _MOST_SHARES)


def _added(commit: FeedCommit, figure: str) -> int:
    """A figure from the commit's summary, or zero. A wrong one only spreads the work less evenly."""
    stated = str(commit.snapshot.summary.get(f"{'added' if commit.parent else 'total'}-{figure}"))
    return int(stated) if stated.isdecimal() else 0


def _with_schema(metadata: Metadata, schema_id: int | None) -> Metadata:
    if schema_id in (None, metadata.schema.get("schema-id")):
        return metadata
    if all(schema.get("schema-id") != schema_id for schema in metadata.schemas):
        raise EqdvError(Code.CONFLICT, f"The table's schema {schema_id} has expired since the feed began. Run again.")
    return Metadata(metadata.json | {"current-schema-id": schema_id}, metadata.location, metadata.full_name)


def _field_ids(words: Iterable[str], ids: dict[str, int], what: str) -> tuple[int, ...]:
    """Names may be in any letter case, and separated by commas, unless a column has that very name."""
    names = (part for word in words for part in ([word] if word in ids else map(str.strip, word.split(","))))
    chosen = []
    for name in filter(None, names):
        matches = [name] if name in ids else [other for other in ids if other.casefold() == name.casefold()]
        if len(matches) != 1:
            hint = did_you_mean(name, ids) or f" It has: {some_of(ids)}."
            raise WrongArgument(Code.USAGE, f"The table has no {what} {name}.{hint}")
        chosen.append(ids[matches[0]])
    return tuple(dict.fromkeys(chosen))
