"""`status`, `history`, `verify`, `peek` and `check`. None of them changes a table."""

from collections.abc import Callable, Iterable, Mapping
from datetime import date
from os import PathLike
from typing import overload

from eqdv.pipeline.api.calls import public, succeeded
from eqdv.pipeline.inspection import check as checks
from eqdv.pipeline.inspection import events, verification
from eqdv.pipeline.inspection import peek as peeking
from eqdv.pipeline.inspection import status as statuses
from eqdv.pipeline.inspection.range_verification import RangeVerifyReport, verify_since
from eqdv.pipeline.inspection.status_report import StatusReport
from eqdv.pipeline.options import (
    CatalogLike,
    Duration,
    Properties,
    TableLike,
    check_callable,
    checked_value,
    settings_of,
    table_ref,
)
from eqdv.tables import value_types
from eqdv.tables.common.errors import Code, WrongArgument


@public
def status(
    table: TableLike,
    *,
    max_lag: Duration | None = None,
    target_branch: str | None = None,
    staging_branch: str | None = None,
    tag: str | None = None,
    mirror: str | None = None,
    changelog: str | None = None,
    catalog: CatalogLike = None,
    catalog_properties: Properties = None,
) -> StatusReport:
    """Report a table's backlog and health, from metadata alone.

    A lag over `max_lag` gives the outcome `lagging`, and raises nothing.
    """
    settings = settings_of(
        {
            "target_branch": target_branch,
            "staging_branch": staging_branch,
            "tag": tag,
            "mirror": mirror,
            "changelog": changelog,
        }
    )
    limit = checked_value("max_lag", max_lag)
    return succeeded(statuses.status(table_ref(table, catalog, catalog_properties).open(), settings, limit))


@public
def history(
    table: TableLike,
    *,
    since: Duration | date | None = None,
    limit: int | None = None,
    catalog: CatalogLike = None,
    catalog_properties: Properties = None,
) -> events.HistoryReport:
    """List what eqdv did to a table.

    `since` is a moment or a duration back from now, and `limit` keeps only the newest events.
    """
    start, most = checked_value("since", since), checked_value("limit", limit)
    return events.history(table_ref(table, catalog, catalog_properties).open(), start, most)


@overload
def verify(
    table: TableLike,
    *,
    snapshot: int | None = None,
    target_branch: str | None = None,
    catalog: CatalogLike = None,
    catalog_properties: Properties = None,
) -> verification.VerifyReport: ...


@overload
def verify(
    table: TableLike,
    *,
    since: Duration | date,
    target_branch: str | None = None,
    catalog: CatalogLike = None,
    catalog_properties: Properties = None,
) -> RangeVerifyReport: ...


@public
def verify(
    table: TableLike,
    *,
    snapshot: int | None = None,
    since: Duration | date | None = None,
    target_branch: str | None = None,
    catalog: CatalogLike = None,
    catalog_properties: Properties = None,
) -> verification.VerifyReport | RangeVerifyReport:
    """Prove that a conversion or a compaction changed no row, or raise. By default it checks the newest one.

    `since` is a moment or a duration back from now. With it, every commit of eqdv's since then is checked.
    """
    settings = settings_of({"target_branch": target_branch})
    chosen, start = checked_value("snapshot", snapshot), checked_value("since", since)
    if chosen is not None and start is not None:
        raise WrongArgument(Code.USAGE, "since is not allowed with snapshot. Choose one.")
    opened = table_ref(table, catalog, catalog_properties).open()
    branch = settings.branches_for(opened.load()).target
    if start is not None:
        return succeeded(verify_since(opened, branch, start))
    return succeeded(verification.verify(opened, branch, chosen))


@public
def peek(
    table: TableLike,
    where: Mapping[str, object] | str | Iterable[str],
    *,
    limit: int = 20,
    live: bool = False,
    index_location: str | PathLike[str] | None = None,
    target_branch: str | None = None,
    catalog: CatalogLike = None,
    catalog_properties: Properties = None,
) -> peeking.PeekReport:
    """Show each version of a row, and the delete that removed it.

    `where` is `{"id": 42}`, or `"id=42"` as on the command line.
    """
    settings = settings_of({"index_location": index_location, "target_branch": target_branch})
    if not (wanted := where if isinstance(where, Mapping) else checked_value("where", where, value_types.CONDITIONS)):
        raise WrongArgument(Code.USAGE, 'where names no column. Write it like {"id": 42}.')
    limit, live = checked_value("limit", limit), checked_value("live", live)
    return peeking.peek(table_ref(table, catalog, catalog_properties).open(), settings, wanted, limit, live_only=live)


@public
def check(
    table: TableLike,
    *,
    target_branch: str | None = None,
    staging_branch: str | None = None,
    catalog: CatalogLike = None,
    catalog_properties: Properties = None,
    on_finding: Callable[[checks.Finding], object] | None = None,
) -> checks.CheckReport:
    """Try whether the catalog and the storage allow all that eqdv does, and raise if they don't.

    `on_finding` is called with each result as it comes, which shows which check hangs.
    """
    check_callable("on_finding", on_finding)
    settings = settings_of({"target_branch": target_branch, "staging_branch": staging_branch})
    return succeeded(checks.check(table_ref(table, catalog, catalog_properties), settings, on_finding))
