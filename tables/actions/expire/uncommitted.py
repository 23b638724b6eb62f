"""Files that a stopped streaming writer will commit when it starts again. No snapshot names them yet.

Expiry keeps the snapshots that such a writer needs, so orphan removal keeps its files too.
"""

import math
import re
from collections.abc import Iterable, Sequence

from eqdv.tables.actions.expire.holds import writer_holds
from eqdv.tables.actions.expire.policy import DAY_SECONDS, Policy
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.storage import Listed, Storage
from eqdv.tables.spec.avro import Container
from eqdv.tables.spec.metadata import Metadata

# Flink's ManifestOutputFileFactory: job, operator, subtask, attempt, checkpoint, file count and an optional suffix.
_FLINK_MANIFEST = re.compile(r"(?P<job>[^-]+)-(?P<operator>.*?)-\d{5}-\d+-(?P<checkpoint>\d+)-\d{5,}(-.+)?\.avro")


def is_flink_manifest(path: str) -> bool:
    return _FLINK_MANIFEST.fullmatch(path.rpartition("/")[2]) is not None


def writers_cut_off(metadata: Metadata, policy: Policy, now_ms: int) -> float:
    """The time, in seconds since the epoch, after which a file may be a streaming writer's that has not timed out.

    A writer fills its next files while it commits, so the time is a day before its last commit.
    """
    held = {key for hold in writer_holds(metadata, metadata.refs, policy, now_ms) for key in hold.snapshots}
    last_commit_ms: float = min((metadata.snapshots.header(key).timestamp_ms for key in held), default=math.inf)
    return last_commit_ms / 1000 - DAY_SECONDS


def checkpointed_files(
    storage: Storage, metadata: Metadata, listed: Iterable[Listed], policy: Policy, now_ms: int
) -> list[str]:
    """The manifests of Flink's checkpoints among the listed files, and the files that those name.

    A checkpoint that has not been committed counts while the table has a snapshot of its job. It also counts until the
    writer timeout, since a job's first checkpoint has no snapshot before it.
    """
    committed = _committed_checkpoints(metadata)

    def is_pending(file: Listed) -> bool:
        if not (name := _FLINK_MANIFEST.fullmatch(file.path.rpartition("/")[2])):
            return False
        if name["job"] in committed:
            return int(name["checkpoint"]) > committed[name["job"]].get(name["operator"], -1)
        return now_ms - file.modified_at * 1000 <= policy.writer_timeout_ms

    manifests = [file.path for file in listed if is_pending(file)]

    def files_in(path: str) -> Sequence[str]:
        try:
            blocks = Container(storage.read(path), path).blocks()
            return [entry["data_file"]["file_path"] for block in blocks for entry in block if "data_file" in entry]
        except EqdvError as error:
            # A job that died while it wrote the manifest never completed that checkpoint.
            if error.code not in (Code.FILE_MISSING, Code.FILE_CORRUPT):
                raise
            return []

    named = storage.each(files_in, manifests, metadata.table_location)
    return [*manifests, *(path for paths in named for path in paths)]


def _committed_checkpoints(metadata: Metadata) -> dict[str, dict[str, int]]:
    """The last checkpoint that the snapshots show, by Flink job and then by operator."""
    committed: dict[str, dict[str, int]] = {}
    for header in sorted(metadata.snapshots.headers(), key=lambda header: header.timestamp_ms):
        summary = metadata.snapshots[header.id].get("summary") or {}
        checkpoint = str(summary.get("flink.max-committed-checkpoint-id"))
        if "flink.job-id" in summary and checkpoint.isdecimal():
            committed.setdefault(summary["flink.job-id"], {})[summary.get("flink.operator-id", "")] = int(checkpoint)
    return committed
