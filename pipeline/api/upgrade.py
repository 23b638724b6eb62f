"""`upgrade`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from eqdv.pipeline.api.calls import public
from eqdv.pipeline.options import CatalogLike, Properties, TableLike, check_callable, table_ref
from eqdv.tables.actions import upgrade as action
from eqdv.tables.actions.expire.policy import WRITER_TIMEOUT_SECONDS
from eqdv.tables.actions.expire.upsert_sinks import upgrade_warnings
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.records import TableRecord


@dataclass(frozen=True, kw_only=True)
class UpgradeReport(TableRecord):
    """The `outcome` is `committed` or `nothing-to-do`."""

    previous_format_version: int
    format_version: int
    # What the upgrade does to the writers that eqdv sees in the table's history.
    warnings: tuple[str, ...] = ()


@public
def upgrade(
    table: TableLike,
    *,
    confirm: Callable[[UpgradeReport], bool] | None = None,
    catalog: CatalogLike = None,
    catalog_properties: Properties = None,
) -> UpgradeReport:
    """Move a table to format version 3. It cannot be undone: check its readers, and drain its writers, first.

    `confirm` is shown what would be done, and answers whether to do it.
    """
    check_callable("confirm", confirm)
    opened = table_ref(table, catalog, catalog_properties).open()
    seen = opened.load()
    report = UpgradeReport(
        table=opened.name,
        outcome="committed" if seen.format_version < action.VECTOR_VERSION else "nothing-to-do",
        previous_format_version=seen.format_version,
        format_version=action.VECTOR_VERSION,
    )
    if report.outcome == "committed":
        since_ms = opened.clock.now_ms() - 1000 * WRITER_TIMEOUT_SECONDS
        report = replace(report, warnings=tuple(upgrade_warnings(seen, since_ms)))
        if confirm and not confirm(report):
            raise EqdvError(Code.DECLINED, "The upgrade was not confirmed, and the table is unchanged.")
        action.upgrade(opened, seen)
    return report
