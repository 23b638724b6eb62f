"""`eqdv peek`."""

import argparse
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from eqdv.pipeline.cli import arguments, output
from eqdv.tables.common.text import format_moment, plural

if TYPE_CHECKING:
    from eqdv.pipeline.inspection.peek import Cells, Delete, PeekReport, RowVersion

_LONGEST_VALUE = 200


def register(commands: Any) -> None:
    parser = arguments.add_command(commands, "peek", "show each version of a row, and what removed it", run)
    parser.add_argument("where", nargs="+", metavar="COLUMN=VALUE", help="such as id=42, day=2024-03-01 or s.a=NULL")


def run(args: argparse.Namespace) -> int:
    from eqdv.pipeline import peek

    report = peek(args.table, args.where, **arguments.keywords(args))
    if args.json:
        output.say_json(report.to_json())
    else:
        output.say("\n".join(map(output.printable, _describe(report))))
    return output.DONE


def _describe(report: "PeekReport") -> Iterator[str]:
    versions, total, types = report.versions, report.version_count, report.types
    count = f"{plural(total, 'version')}, {sum(version.live for version in versions):,} live"
    if total > len(versions):
        count = f"{plural(total, 'version')}; the newest {len(versions):,} follow (see --limit)"
    yield f"{report.table}, branch {report.branch}, {row_text(report.key, types)}: {count if total else 'no row'}."
    for number, version in enumerate(versions, total - len(versions) + 1):
        yield ""
        yield f"{number}. {'LIVE' if version.live else 'deleted'}  {row_text(version.values, types)}"
        yield f"   Row {version.position} of {version.data_file}"
        yield f"     {_commit(version)}"
        first = version.first_removed_by
        others = [delete for delete in version.removed_by if delete != first]
        verb = "Also removed by" if first in version.removed_by else "Now hidden by"
        # Show only one further delete, since a key that is updated often matches every later one.
        for label, delete in [("Removed by", first), *((verb, other) for other in others[:1])] if first else []:
            yield f"   {label} the {delete.kind.replace('-', ' ')} {delete.file}"
            yield f"     {_commit(delete)}"
        if len(others) > 1:
            yield f"   It matches {plural(len(others) - 1, 'later delete')} too."
    yield ""
    yield (
        f"Read {plural(report.data_files_read, 'data file')}, and skipped {report.data_files_skipped:,} by "
        "their bounds or the index. Versions that a compaction has dropped are not found."
    )
    if versions and report.columns_not_shown:
        yield f"Columns that peek cannot show: {', '.join(report.columns_not_shown)}."


def _commit(added: "RowVersion | Delete") -> str:
    when = format_moment(added.committed_at) if added.committed_at else "expired"
    return f"added by snapshot {added.snapshot_id} ({when})"


def row_text(cells: "Cells", types: Mapping[str, str]) -> str:
    """A row's values, as `peek` accepts them. Long ones are cut short."""
    return ", ".join(f"{name}={_literal(value, types[name])}" for name, value in cells.items())


def _literal(value: object, type_name: str) -> str:
    if value is None or isinstance(value, bool):
        return "NULL" if value is None else str(value).lower()
    text = str(value)[:_LONGEST_VALUE]
    # The quotes keep a string from passing for NULL, or for further columns.
    shown = "'" + text.replace("'", "''") + "'" if type_name == "string" else text
    return shown + "..." * (len(str(value)) > _LONGEST_VALUE)
