"""Which catalog entry a mirror or a changelog belongs to.

A UUID does not tell: a table that is registered a second time has the same UUID, refs and properties, and other rows
as soon as someone writes to it. So a mirror records its source's name, and a new name needs proof of a rename.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from posixpath import basename

from eqdv.tables.actions.publish.hold import PREFIX, MirrorHold
from eqdv.tables.actions.publish.record import SAME_CATALOG, MirrorRecord, refusal
from eqdv.tables.catalogs import connect
from eqdv.tables.catalogs.base import CatalogTable, NoSuchTable
from eqdv.tables.catalogs.names import Identifier, format_name, parse_name
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.patterns import CatalogListing
from eqdv.tables.properties import key_of
from eqdv.tables.settings import stored_table_name
from eqdv.tables.spec.metadata import Metadata


def catalog_to_record(source: CatalogTable, mirror: CatalogTable) -> str:
    return SAME_CATALOG if source.catalog is mirror.catalog else source.catalog.name.lower()


def claimed(record: MirrorRecord, mirror: CatalogTable, source: CatalogTable, metadata: Metadata) -> MirrorRecord:
    """The mirror's record with both tables' names of today. Raises if the mirror may be another entry's."""
    record = record._replace(name=format_name(mirror.identifier))
    catalog, name = catalog_to_record(source, mirror), format_name(source.identifier)

    def not_ours(reason: str) -> EqdvError:
        return refusal(
            f"The table {format_name(mirror.identifier)} mirrors {record.table}, which has the same UUID as {name}. "
            f"{reason}",
            f"Give {name} a mirror of another name, or unset its property eqdv.mirror",
        )

    if (recorded_catalog := _recorded_catalog(record, mirror)) not in (None, catalog):
        where = f"a catalog configured as {recorded_catalog}" if recorded_catalog else "the mirror's catalog"
        raise not_ours(f"That one is in {where}, and this one in {source.catalog.name}")
    recorded = parse_name(record.table)
    if recorded == source.identifier or _differs_only_in_case(source, recorded):
        return record._replace(catalog=catalog)
    if (old := _load(source, recorded)) and old.uuid == metadata.uuid:
        raise not_ours("It is a second registration")
    if not MirrorHold(record.hold).descends_from(metadata, record.snapshot_id):
        raise not_ours("It lacks the mirror's snapshot, so it is a second registration and no rename")
    for twin, _ in _twins(source, metadata, {recorded[:-1], source.identifier[:-1]}):
        raise not_ours(f"So has {twin}, and eqdv cannot tell which of them {record.table} was renamed to")
    return record._replace(catalog=catalog, table=name)


def is_sole_heir(source: CatalogTable, metadata: Metadata, recorded: Identifier) -> bool:
    """Whether an entry has the recorded name, or else is the only one that the recorded table can have become."""
    if recorded == source.identifier or _differs_only_in_case(source, recorded):
        return True
    if (old := _load(source, recorded)) and old.uuid == metadata.uuid:
        return False
    return not any(_twins(source, metadata, {recorded[:-1], source.identifier[:-1]}))


def require_sole_claim(source: CatalogTable, metadata: Metadata, name: str, kind: str = "mirror") -> None:
    """Raises if a second registration is about to create the mirror or changelog that it inherited a property for.

    An entry whose folder is named after it is the original, and needs no search.
    """
    key, folder = key_of(kind), basename(metadata.table_location.rstrip("/"))
    if name != stored_table_name(metadata, kind) or folder.lower() == source.identifier[-1].lower():
        return
    for twin, other in _twins(source, metadata, [source.identifier[:-1]]):
        if other.properties.get(key) == metadata.properties[key] and stored_table_name(other, kind) == name:
            raise refusal(
                f"The {kind} {name} was not created: {twin} has the same UUID as "
                f"{format_name(source.identifier)}, and the same property {key}",
                "Unset or change the property on the one that is a second registration",
            )


def require_not_renamed(mirror: CatalogTable, source: Metadata, branch: str, hold: MirrorHold) -> None:
    """Raises if a mirror that is about to be created may exist already, under another name.

    The renamed one would fall behind. If it uses the same hold, expiry would also delete its files.
    """
    if not any(ref.startswith(PREFIX) for ref in source.refs):
        return
    everywhere = chain(_listed(mirror, [mirror.identifier[:-1]]), _listed(mirror, [()], "**"))
    for name, other in _other_tables(mirror, everywhere):
        record = None
        with suppress(EqdvError):  # A record that cannot be read is not one that this run has written.
            record = MirrorRecord.of(other)
        if not (record and (record.table_uuid, record.branch) == (source.uuid, branch) and record.hold in source.refs):
            continue
        # A mirror keeps its first hold, and may have had this name in between without eqdv seeing it.
        if record.hold == hold.branch or not _was_last_named(record, name):
            raise refusal(
                f"The mirror {format_name(mirror.identifier)} was not created, since this table's mirror has been "
                f"renamed to {name}",
                "Give --mirror or eqdv.mirror the new name, or rename it back",
            )


def _was_last_named(record: MirrorRecord, name: str) -> bool:
    """A record of version 1 has only its hold's name, which ends with the mirror's first. Some catalogs ignore case."""
    if record.name is not None:
        return record.name.lower() == name.lower()
    ending = MirrorHold.for_mirror(name, record.branch).branch.removeprefix(PREFIX)
    return record.hold.lower().endswith(ending.lower())


def _recorded_catalog(record: MirrorRecord, mirror: CatalogTable) -> str | None:
    """A record of version 1 names no catalog. But its hold's name has the mirror's catalog, if that differed."""
    if record.catalog is not None:
        return record.catalog
    beside = MirrorHold.for_mirror(format_name(mirror.identifier), record.branch)
    return SAME_CATALOG if record.hold == beside.branch else None


def _differs_only_in_case(entry: CatalogTable, other: Identifier) -> bool:
    """Whether the names are one entry's, in a catalog that ignores case, as Hive and Glue do."""
    wanted = format_name(entry.identifier).lower()
    if format_name(other).lower() != wanted:
        return False
    listed = _listed(entry, {entry.identifier[:-1], other[:-1]} if _load(entry, other) else [])
    return len({name for name in listed if format_name(name).lower() == wanted}) == 1


def _twins(entry: CatalogTable, metadata: Metadata, namespaces: Iterable[Identifier]) -> Iterator[tuple[str, Metadata]]:
    others = _other_tables(entry, _listed(entry, namespaces))
    return ((name, other) for name, other in others if other.uuid == metadata.uuid)


def _listed(entry: CatalogTable, namespaces: Iterable[Identifier], pattern: str = "*") -> Iterator[Identifier]:
    """The tables in some namespaces of an entry's catalog, as far as eqdv has the right to list them."""
    for namespace in namespaces:
        listing = CatalogListing(entry.catalog)
        yield from listing.matches(namespace, (pattern,))
        if listing.error and listing.error.retryable:
            raise listing.error


def _other_tables(entry: CatalogTable, names: Iterable[Identifier]) -> Iterator[tuple[str, Metadata]]:
    """The named tables of an entry's catalog, except the entry itself and those that eqdv may not or cannot read."""
    for name in names:
        try:
            if name != entry.identifier and not _differs_only_in_case(entry, name) and (found := _load(entry, name)):
                yield format_name(name), found
        except EqdvError as error:
            if error.retryable:
                raise


def _load(beside: CatalogTable, identifier: Identifier) -> Metadata | None:
    try:
        return connect.entry(beside.catalog, identifier, beside.storage.clock).load()
    except NoSuchTable:
        return None
