"""The snapshot that a conversion was planned on, with position deletes in place of its equality deletes.

A cycle resolves every delete up to that snapshot, its *base*. So the base can be published as a clean snapshot, however
far the writer has moved on.
"""

from dataclasses import replace

from eqdv.tables.actions.convert.audit import Audit
from eqdv.tables.actions.convert.coverage import Resolved
from eqdv.tables.actions.convert.plan import Conversion
from eqdv.tables.actions.convert.repeats import write_copies
from eqdv.tables.actions.convert.replacement import replacement_on
from eqdv.tables.actions.deletes.writing import write_rewrites
from eqdv.tables.actions.publish.publisher import Clean
from eqdv.tables.commits.drafts import Drafts
from eqdv.tables.commits.restatements import Contents
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.live import FileChanges, LiveFiles, Manifest
from eqdv.tables.spec.blocks import Block, Entries
from eqdv.tables.spec.entries import pack
from eqdv.tables.spec.manifests import DATA
from eqdv.tables.spec.metadata import Metadata, Snapshot
from eqdv.tables.table import Table


class CleanBase:
    """Works out the files of the clean snapshot, for each attempt at a conversion's commit."""

    def __init__(self, table: Table, plan: Conversion, resolved: Resolved, audit: Audit | None) -> None:
        self._table = table
        self._plan = replace(plan, promotion=None)
        # A promotion's positions also hold staged deletes, which the base has not seen.
        self._planned = None if plan.promotion else resolved
        self._anew = Resolved(table, self._plan, {}, None, resolved.resolve)
        self._audit = audit.of(plan.removals) if audit and plan.promotion else audit

    def on(self, drafts: Drafts, metadata: Metadata, head: LiveFiles) -> Clean | None:
        """The clean base, or None if the plan took only part of the backlog, or expiry may have deleted a file."""
        if (base := self._plan.base) is None:
            return None
        try:
            contents = self._converted(drafts, metadata, base)
        except EqdvError as error:
            if not error.may_be_missing or base.id in self._table.load().snapshots:
                raise
            return None
        if contents and base.id not in metadata.snapshots:
            contents = _without_expired(contents, head)
        contents = _with_row_ids(contents, head) if contents else None
        return Clean(base, contents) if contents else None

    def _converted(self, drafts: Drafts, metadata: Metadata, base: Snapshot) -> Contents | None:
        table, plan, resolved = self._table, self._plan, self._planned
        live = (resolved and resolved.base) or table.live(metadata, base)
        if not {delete.id for delete in live.equality_deletes} <= {delete.id for delete in plan.removals}:
            return None
        contents = Contents(live, base.sequence_number, metadata.snapshots.get(base.id, {}).get("schema-id"))
        if not live.equality_deletes:
            return contents
        if resolved is None or not resolved.accounts_for_base:
            resolved = self._anew
            resolved.account_for(metadata, base)
        found = replacement_on(table, drafts, metadata, live, plan, resolved)
        write_copies(drafts, found.merged.copies)
        written = write_rewrites(table, drafts, metadata, found.merged.rewrites, resolved.late)
        if self._audit:
            self._audit.check_rows(metadata, live, found.data, found.staged, found.merged, written)
        removed = [*found.removals, *found.merged.removed]
        return contents._replace(added=list(written.values()), removed=removed, copies=found.merged.copies)


def _without_expired(contents: Contents, head: LiveFiles) -> Contents | None:
    """The contents of an expired snapshot, of which only the files that the head has too are sure to exist."""
    difference, removed = FileChanges.between(contents.live.blocks, head.blocks), {file.id for file in contents.removed}
    gone = (path not in head.data for path in difference.removed_paths)
    if any(gone) or any(delete.id not in removed for delete in difference.removed):
        return None
    return contents._replace(rewritten=_manifest_paths(contents.live) - _manifest_paths(head))


def _manifest_paths(live: LiveFiles) -> set[str]:
    return {manifest.manifest_file["manifest_path"] for manifest in live.manifests}


def _with_row_ids(contents: Contents, head: LiveFiles) -> Contents | None:
    """The contents with the row ids that the branch has assigned since an upgrade to version 3.

    The result is None if the head no longer shows which ids a file got. The next cycle's base has them all.
    """
    live = contents.live
    if not any(map(_lacks_row_ids, live.current_manifests)) or any(map(_lacks_row_ids, head.current_manifests)):
        return contents
    if live.repeats:
        return None
    in_head = {manifest.manifest_file["manifest_path"]: manifest for manifest in head.manifests}
    manifests, rewritten = [], set(contents.rewritten)
    for manifest in live.current_manifests:
        path = manifest.manifest_file["manifest_path"]
        if not _lacks_row_ids(manifest):
            manifests.append(manifest)
        elif path in in_head:
            manifests.append(in_head[path])
        elif numbered := _numbered_by_file(manifest, head):
            manifests.append(numbered)
            rewritten.add(path)
        else:
            return None
    return contents._replace(live=LiveFiles(live.manifest_list, manifests), rewritten=rewritten)


def awaits_row_ids(metadata: Metadata, head: LiveFiles) -> bool:
    """Whether the branch's next snapshot will be the one to assign row ids, as the first after an upgrade is."""
    return metadata.format_version >= 3 and any(map(_lacks_row_ids, head.current_manifests))


def _lacks_row_ids(manifest: Manifest) -> bool:
    return manifest.manifest_file["content"] == DATA and manifest.manifest_file.get("first_row_id") is None


def _numbered_by_file(manifest: Manifest, head: LiveFiles) -> Manifest | None:
    """A manifest that the head has merged away, with each file's first row id stated as the head has it."""
    entries = []
    for entry in (entry for block in manifest.entries.blocks for entry in block.live):
        later = head.data.get(entry.file.path)
        if later is None or later.file.id != entry.file.id:
            return None
        record = entry.encoded_record()
        record["data_file"]["first_row_id"] = later.data_file()["first_row_id"]
        entries.append(entry._replace(packed=pack(record)))
    return Manifest(manifest.manifest_file, Entries([Block(entries)], manifest.entries.measured))
