"""`expire`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from os import PathLike

from eqdv.pipeline.api.calls import public, succeeded
from eqdv.pipeline.options import (
    CatalogLike,
    Duration,
    Properties,
    TableLike,
    check_callable,
    checked,
    checked_value,
    table_ref,
)
from eqdv.tables.actions.expire import action
from eqdv.tables.actions.expire.guards import require_cleanable
from eqdv.tables.actions.expire.orphans import Orphans, find_orphans, remove_orphans
from eqdv.tables.actions.expire.policy import ORPHAN_AGE_SECONDS, ExpirySettings, owns_its_files
from eqdv.tables.actions.expire.report import ExpiryReport, Orphan
from eqdv.tables.common.commit_count import counting_commits
from eqdv.tables.common.errors import Code, EqdvError, Inapplicable, WrongArgument, as_eqdv_error
from eqdv.tables.properties import property_warnings
from eqdv.tables.settings import Settings
from eqdv.transforms.keys.erasure import erase_expired_keys

Folder = str | PathLike[str]
# A callback that is given the table's name and the orphan files, and answers whether to delete them.
Confirm = Callable[[str, Sequence[Orphan]], bool]


class _SharesItsFiles(Inapplicable):
    outcome = "gc-disabled"


@public
def expire(
    table: TableLike,
    *,
    older_than: Duration | None = None,
    retain_last: int | None = None,
    max_metadata_size: int | str | None = None,
    orphans: bool = False,
    orphans_older_than: Duration | None = None,
    orphans_in: Folder | Iterable[Folder] = (),
    confirm: Confirm | None = None,
    dry_run: bool = False,
    staging_branch: str | None = None,
    target_branch: str | None = None,
    index_location: Folder | None = None,
    catalog: CatalogLike = None,
    catalog_properties: Properties = None,
) -> ExpiryReport:
    """Remove old snapshots, and delete the files that only they need. With `orphans`, delete orphan files too."""
    branches = checked(staging_branch=staging_branch, target_branch=target_branch)
    retention = checked(older_than=older_than, retain_last=retain_last, max_metadata_size=max_metadata_size)
    settings = ExpirySettings(**retention, **checked(dry_run=dry_run), **branches)
    index_settings = Settings(**checked(index_location=index_location, dry_run=dry_run), **branches)
    age = checked_value("orphans_older_than", orphans_older_than) or ORPHAN_AGE_SECONDS
    folders = checked_value("orphans_in", orphans_in) or []
    check_callable("confirm", confirm)
    if not (orphans := checked_value("orphans", orphans)) and (folders or orphans_older_than is not None):
        raise WrongArgument(Code.USAGE, "orphans_in and orphans_older_than say which orphans go. Add orphans=True.")

    opened = table_ref(table, catalog, catalog_properties).open()
    metadata = opened.load()
    try:
        require_cleanable(opened, metadata)
    except EqdvError as error:
        raise error if owns_its_files(metadata) else _SharesItsFiles(error.code, error.message) from None
    with counting_commits(opened.name) as count:
        report = action.expire(opened, settings)
    if count.commits and report.outcome == "nothing-to-do":  # It has only renewed one of eqdv's records.
        report = replace(report, outcome="committed")
    unerased = [] if report.outcome == "paused" else erase_expired_keys(opened, index_settings)
    report = replace(report, table=opened.name, warnings=(*report.warnings, *unerased, *property_warnings(metadata)))
    if not orphans or report.error or report.outcome == "paused":
        return succeeded(report)
    try:
        search = find_orphans(opened, age, folders, dry_run=settings.dry_run)
        report = _having_found(report, search)
        if report.orphans and not settings.dry_run:
            if confirm and not confirm(opened.name, report.orphans):
                raise EqdvError(Code.DECLINED, "The listing was not confirmed, and no orphan was deleted.")
            deleted = remove_orphans(opened, search)
            report = replace(report.having_left(deleted.left), orphans_deleted=len(deleted.paths), error=deleted.error)
    except Exception as error:  # The report must still show the expiry, which has been committed.
        report = replace(report, error=as_eqdv_error(error))
    return succeeded(report)


def _having_found(report: ExpiryReport, search: Orphans) -> ExpiryReport:
    unsearched = (
        f"{folder} was not searched for orphans. If no other table writes there, name it with --orphans-in."
        for folder in search.unsearched
    )
    listing = tuple(Orphan(path, size, datetime.fromtimestamp(modified, UTC)) for path, size, modified in search.files)
    warnings = tuple(dict.fromkeys([*report.warnings, *search.warnings, *unsearched]))
    return replace(report.having_left(search.left), orphans=listing, warnings=warnings)
