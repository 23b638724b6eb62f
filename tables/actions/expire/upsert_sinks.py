"""Upsert sinks on format version 3, such as Flink's, which cannot commit once their branch's history has expired.

Iceberg's delta writer, on which these sinks are built, writes a deletion vector when a key changes twice in one commit.
The sink gives Java no snapshot to validate from, so Java checks the vector against the branch's whole history. The
commit fails with "Cannot determine history" if the oldest snapshot names a parent, and it fails at a manifest that is
deleted while Java looks.

Removing that parent's id satisfies the sink. But Java then takes the oldest snapshot for the table's first, so a reader
that starts from an expired time starts later and gets no error. A first snapshot that fails to read is no way out: it
also stops every stream that starts from the oldest snapshot. So the history stays, unless the table's owner chooses.

Through REST there is not even that choice. No update changes a snapshot. To add the oldest again without its parent
would set the table's sequence number back, and a server would refuse its row ids.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from eqdv.tables.actions.publish.hold import PREFIX as MIRROR_PREFIX
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.history import listed_path
from eqdv.tables.spec.metadata import Metadata, Snapshot
from eqdv.tables.staging.progress import ACTION
from eqdv.tables.table import Table

_FLINK_JOB = "flink.job-id"
_LOOKS, _SECONDS_BETWEEN = 20, 0.5


def sink_that_may_write_vectors(metadata: Metadata, path: Sequence[int], since_ms: float) -> str | None:
    """A name for the branch's upsert sink, if it has one that has committed since then.

    `path` holds the ids of the branch's snapshots, newest first.
    """
    if metadata.labelled(_shows_upsert_sink).keys().isdisjoint(path):
        return None
    commits = metadata.labelled(_may_be_by_sink)
    last = Snapshot.of(metadata.snapshots[next(key for key in path if key in commits)])
    if last.timestamp_ms < since_ms:
        return None
    return f"the Flink job {last.summary[_FLINK_JOB]}" if _FLINK_JOB in last.summary else "the upsert sink"


def upgrade_warnings(metadata: Metadata, since_ms: float) -> Iterator[str]:
    """What an upgrade to version 3 would do to each upsert sink that has been writing since then."""
    for branch in sorted(name for name, ref in metadata.refs.items() if ref["type"] == "branch"):
        path, has_expired = listed_path(metadata, branch)
        if not branch.startswith(MIRROR_PREFIX) and (name := sink_that_may_write_vectors(metadata, path, since_ms)):
            sink = f"On version 3, {name}, which writes deletes to {branch}, cannot commit a deletion vector"
            if not has_expired:
                yield f"{sink} once history has expired, so eqdv will expire none, and the table will keep growing."
            else:
                yield f"{sink} after history has expired, as it has here. So the job will fail. Stay on version 2."


def wait_for_sink(table: Table, expired: Metadata) -> None:
    """Wait until the sink has committed again, and so has stopped reading the expired snapshots' manifests."""
    for _ in range(_LOOKS):
        with suppress(EqdvError):
            newer = table.load().snapshots.newer_than(expired.last_sequence_number)
            if any(_may_be_by_sink(Snapshot.of(record)) for record in newer):
                return
        table.clock.sleep(_SECONDS_BETWEEN)


def _shows_upsert_sink(snapshot: Snapshot) -> bool:
    """Whether the snapshot has deletes from Flink, or has both equality and position deletes from any other writer.

    Most writers of equality deletes keep one row for each key of a batch, and so never write a vector.
    """
    evidence = "added-delete-files" if _FLINK_JOB in snapshot.summary else "added-position-deletes"
    return _may_be_by_sink(snapshot) and evidence in snapshot.summary


def _may_be_by_sink(snapshot: Snapshot) -> bool:
    """Whether Flink, or another writer of equality deletes, made the snapshot. eqdv's may carry Flink's keys too."""
    summary = snapshot.summary
    return ACTION not in summary and (_FLINK_JOB in summary or "added-equality-deletes" in summary)
