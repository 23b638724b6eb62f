"""Rewrite one group of data files. A rewrite commits nothing, so it may run on any worker, any number of times."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pyroaring import BitMap64

from eqdv.tables.actions.compact.clustering import row_group_mark
from eqdv.tables.actions.compact.packing import target_mark
from eqdv.tables.actions.compact.plan import Group
from eqdv.tables.actions.compact.sorted_runs import order_mark
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.deletion import discard
from eqdv.tables.files.locations import LocationProvider, location_provider
from eqdv.tables.files.positions import Positions, read_positions
from eqdv.tables.files.rewrite.check import find_misstatement
from eqdv.tables.files.rewrite.copy import Copy, copy_rows
from eqdv.tables.files.rewrite.digest import digest_rows
from eqdv.tables.files.rewrite.maps import SUFFIX
from eqdv.tables.files.rewrite.reader import Input, find_unsupported
from eqdv.tables.files.rewrite.schema import RowSchema
from eqdv.tables.files.rewrite.sorted_check import compare_sorted, is_in_order
from eqdv.tables.files.rewrite.sorted_copy import sort_rows
from eqdv.tables.files.rewrite.writer import Output, OutputFormat
from eqdv.tables.files.storage import Storage
from eqdv.tables.live import applicable
from eqdv.tables.spec.columns import NAME_MAPPING
from eqdv.tables.spec.entries import Content, ContentFile
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.partition_paths import partition_path
from eqdv.tables.spec.sort_orders import check_sortable
from eqdv.tables.table import Table


class Premises(NamedTuple):
    """The table state that decided how the inputs were read. If it changes, the rewrite cannot be committed."""

    table_uuid: str | None
    format_version: int
    # Each new column changes the mapping, which means nothing to files that have field ids.
    uses_mapping: bool
    name_mapping: str | None

    @classmethod
    def of(cls, metadata: Metadata, uses_mapping: bool) -> "Premises":
        mapping = metadata.properties.get(NAME_MAPPING) if uses_mapping else None
        return cls(metadata.uuid, metadata.format_version, uses_mapping, mapping)

    def hold(self, metadata: Metadata) -> bool:
        return self == self.of(metadata, self.uses_mapping)


class Rewritten(NamedTuple):
    """A group whose new files are written, and not yet committed."""

    group: Group
    # Empty if no row was live.
    outputs: tuple[Output, ...]
    # For each input, the rows that were left out as dead.
    dropped: Positions
    premises: Premises
    # Dropped fields, whose values the inputs may hold and the outputs do not.
    lost_fields: tuple[int, ...]
    # The rows that each input holds, in the order in which they were read.
    lengths: dict[str, int]

    @property
    def files(self) -> list[ContentFile]:
        return [output_file(self.group, output) for output in self.outputs]


class Abandoned(NamedTuple):
    """A group that will not be committed. The others go on."""

    group: Group
    reason: str
    # None if the table moved on and nothing is wrong.
    code: Code | None = None
    # The inputs that the allow-list refuses, as pairs of a path and a reason.
    unsupported: tuple[tuple[str, str], ...] = ()


def output_file(group: Group, output: Output) -> ContentFile:
    first = group.inputs[0].file
    sizes = output.rows, output.size
    return ContentFile(
        output.path, Content.DATA, "parquet", first.scope, *sizes, group.sequence_number, 0, identity=first.identity
    )


class Destination(NamedTuple):
    """The format and the place of new files. One load of the table, made after the plan, serves many groups."""

    metadata: Metadata
    format: OutputFormat
    locations: LocationProvider
    # Dropped fields, whose values the inputs may hold and the outputs do not.
    lost_fields: tuple[int, ...]

    @classmethod
    def load(cls, table: Table, keys: tuple[int, ...]) -> "Destination":
        """`keys` are the fields that waiting equality deletes use."""
        metadata = table.load()
        schema, locations = RowSchema.of(metadata, keys), location_provider(metadata)
        if obstacle := schema.obstacle:
            raise EqdvError(Code.UNSUPPORTED, f"The files cannot be compacted, since {obstacle}.")
        kept = schema.field_ids
        others = set(range(metadata.json["last-column-id"] + 1)) - kept
        lost = tuple(sorted(RowSchema.of(metadata, others).field_ids - kept))
        return cls(metadata, OutputFormat(metadata, schema), locations, lost)


def rewrite_group(
    table: Table, group: Group, destination_for: Callable[[tuple[int, ...]], Destination], *, memory: int, verify: bool
) -> Rewritten | Abandoned:
    written: list[str] = []
    try:
        try:
            return _rewrite(table, group, destination_for(group.keys), memory, verify, written)
        except BaseException:  # No commit can name these files yet, so they are safe to delete.
            discard(table.storage, written)
            raise
    except EqdvError as error:
        if error.code == Code.UNSUPPORTED:
            return Abandoned(group, error.message, error.code, _unsupported_inputs(table, group))
        if error.code == Code.MEMORY:
            return Abandoned(group, f"Some files of {table.name} do not fit in memory. {error.message}", error.code)
        if error.may_be_missing and _has_lost_inputs(table, group):
            return Abandoned(group, INPUTS_GONE)
        return Abandoned(group, error.message, error.code)


INPUTS_GONE = "Another rewrite, a delete or a rollback took some of its files."


def _rewrite(
    table: Table, group: Group, destination: Destination, memory: int, verify: bool, written: list[str]
) -> Rewritten | Abandoned:
    metadata, output_format, locations, lost = destination
    order = group.arrangement.order
    name = f"{uuid.uuid4()}{target_mark(group.target_file_size)}{row_group_mark(group.arrangement)}"
    name += order_mark(order) if order else ""
    folder = partition_path(metadata, group.scope)
    try:
        check_sortable(metadata, order.fields if order else ())
    except ValueError:
        return Abandoned(group, "A column of its sort order was dropped.")

    def new_path() -> str:
        written.append(locations.new_data_location(f"{name}{len(written):05d}{SUFFIX}", folder))
        return written[-1]

    dead = _dead_rows(table, group)
    copy = Copy(
        table.storage, output_format, group.inputs, dead, new_path, group.target_file_size, memory, group.arrangement
    )
    copied = sort_rows(copy) if order else copy_rows(copy)
    premises = Premises.of(metadata, copied.uses_mapping)
    rewritten = Rewritten(group, tuple(copied.outputs), copied.dropped, premises, lost, copied.lengths)
    if verify:
        _verify(table.storage, copy.schema, dead, rewritten, memory)
    return rewritten


def _dead_rows(table: Table, group: Group) -> Positions:
    naming: dict[str, dict[ContentFile, BitMap64]] = {file.path: {} for file in group.files}
    try:
        read = table.storage.each_file(partial(read_positions, table.storage), group.position_deletes)
        for delete, named in zip(group.position_deletes, read, strict=True):
            for path in named.keys() & naming.keys():
                naming[path][delete] = named[path]
    except EqdvError as error:
        if not error.may_be_missing:
            raise
        # A conversion has replaced a delete file, and expiry has removed it. The commit checks the dropped rows again.
        metadata = table.load()
        live = table.live(metadata, metadata.head(group.branch))
        return table.dead_positions(table.position_deletes(live, group.files))
    # A delete file that applies to one input may also name another, to which it does not.
    return {
        file.path: BitMap64().union(*(naming[file.path][d] for d in applicable(file, list(naming[file.path]))))
        for file in group.files
    }


def _unsupported_inputs(table: Table, group: Group) -> tuple[tuple[str, str], ...]:
    """Find all the group's unsupported files at once, so that one more rewrite is enough for the others."""
    try:
        schema = RowSchema.of(table.load(), group.keys)
    except EqdvError:  # The group is abandoned all the same, with the first reason.
        return ()
    return () if schema.obstacle else tuple(find_unsupported(table.storage, group.inputs, schema).items())


def _has_lost_inputs(table: Table, group: Group) -> bool:
    metadata = table.load()
    live = table.live(metadata, metadata.head(group.branch))
    return any(file.path not in live.data for file in group.files)


def _verify(storage: Storage, schema: RowSchema, dead: Positions, rewritten: Rewritten, memory: int) -> None:
    """The new files must hold the live rows of the old ones, and state nothing about them that is untrue."""
    inputs, outputs = rewritten.group.inputs, [Input(file) for file in rewritten.files]
    if order := rewritten.group.arrangement.order:
        problem = compare_sorted(storage, schema, inputs, outputs, dead, memory)
    else:
        after = digest_rows(storage, outputs, schema, {}, memory)
        problem = digest_rows(storage, inputs, schema, dead, memory).difference(after)
    for output, file in zip(rewritten.outputs, rewritten.files, strict=True):
        if not problem and order and output.sort_order_id and not is_in_order(storage, schema, file, order, memory):
            problem = "a new file is not in the order that it claims"
        entry = {"file_path": output.path, "record_count": output.rows, "file_size_in_bytes": output.size}
        if not problem and (misstatement := find_misstatement(storage, entry | output.details)):
            problem = f"a new file would mislead readers: {misstatement}"
    if problem:
        raise EqdvError(
            Code.VERIFY_FAILED,
            f"Verification failed: in the rewrite of {inputs[0].file.path}, {problem}. "
            "It was not committed. Report this.",
        )
