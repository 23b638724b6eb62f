"""What a mirror says about itself, in a table property.

Each commit by eqdv renews the record, so a mirror that differs from its record has been changed by someone else.
"""

import json
from typing import NamedTuple

from eqdv.tables.actions.publish.hold import PREFIX
from eqdv.tables.catalogs.names import split_name
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.locations import metadata_location
from eqdv.tables.files.spelling import is_within
from eqdv.tables.properties import MIRROR_OF
from eqdv.tables.spec.metadata import MAIN, Metadata
from eqdv.tables.staging.progress import ACTION

# Version 2 added `catalog` and `name`, and dropped `last-sequence-number`.
_VERSION = 2
# The value of `catalog` where the source is in the mirror's catalog, under whatever name that is configured.
SAME_CATALOG = ""


class MirrorRecord(NamedTuple):
    # The name of the source's catalog, or SAME_CATALOG. None in a record of version 1.
    catalog: str | None
    # The source's name in that catalog.
    table: str
    table_uuid: str
    branch: str
    # The branch of the source that holds the mirror's files.
    hold: str
    # The mirror's current snapshot, schema and spec, as eqdv left them.
    snapshot_id: int = 0
    schema_id: int = 0
    spec_id: int = 0
    # The mirror's name in its catalog, when eqdv last kept it up. None in a record of version 1.
    name: str | None = None

    @classmethod
    def of(cls, metadata: Metadata) -> "MirrorRecord | None":
        """The record in a table's properties, or None if the table is no mirror."""
        return metadata.setting(MIRROR_OF, _parse, None)

    @property
    def text(self) -> str:
        fields = {name.replace("_", "-"): value for name, value in self._asdict().items()}
        return json.dumps({"version": _VERSION, **fields})


def checked_record(name: str, mirror: Metadata, source: Metadata, branch: str) -> MirrorRecord:
    """Raises unless eqdv made the table as a mirror of that branch, and nobody else has changed it."""
    if (record := MirrorRecord.of(mirror)) is None:
        raise refusal(f"The table {name} exists, and eqdv did not create it", "Give the mirror a name that is free")
    if (record.table_uuid, record.branch) != (source.uuid, branch):
        other = "" if record.table_uuid == source.uuid else ", which has another UUID"
        raise refusal(
            f"The table {name} mirrors the branch {record.branch} of {record.table}{other}",
            f"Give this mirror another name{template_hint(record.table, source)}. "
            "If nobody reads that one any more, drop it without a purge",
        )
    changes = {
        "its snapshots": mirror.ref_id(MAIN) != record.snapshot_id
        or any(ACTION not in (snapshot.get("summary") or {}) for snapshot in mirror.snapshots.values()),
        "its branches or tags": any(ref != MAIN and not ref.startswith("eqdv-") for ref in mirror.refs),
        "its schema": mirror.schema["schema-id"] != record.schema_id,
        "its partitioning": mirror.json["default-spec-id"] != record.spec_id,
        "gc.enabled": mirror.properties.get("gc.enabled", "true").lower() == "true",
        "write.metadata.path": not is_within(metadata_location(mirror, "file"), mirror.table_location),
        MIRROR_OF: not record.hold.startswith(PREFIX),
    }
    if changed := [what for what, differs in changes.items() if differs]:
        raise refusal(
            f"The mirror {name} cannot be kept up: someone else has changed {changed[0]}",
            "Save any rows that were written to it. Then drop it without a purge, and eqdv creates it anew",
        )
    return record


def template_hint(owner: str, source: Metadata) -> str:
    """Advice for two tables of one name in different namespaces, to which `{table}` alone gives the same name."""
    theirs, ours = split_name(owner) or (), source.full_name[1:]
    return ", or add {namespace} to its template" if theirs != ours and theirs[-1:] == ours[-1:] else ""


def cannot_follow(name: str, reason: str) -> EqdvError:
    return refusal(
        f"The mirror {name} cannot be kept up: {reason}", "Drop it without a purge, and eqdv creates it anew"
    )


def refusal(problem: str, remedy: str) -> EqdvError:
    return EqdvError(Code.CONFIGURATION, f"{problem}. {remedy}.")


def _parse(text: str) -> MirrorRecord:
    try:
        stored = json.loads(text)
        if stored["version"] not in (1, _VERSION):
            raise ValueError("a newer release of eqdv wrote it")
        stored = {"catalog": None, "name": None, **stored}
        record = MirrorRecord(*(stored[name.replace("_", "-")] for name in MirrorRecord._fields))
        names = record.catalog or "", record.name or "", record.table, record.hold
        if not all(isinstance(value, str) for value in names):
            raise TypeError
    except (KeyError, TypeError) as error:
        raise ValueError("it is not the record of a mirror") from error
    return record
