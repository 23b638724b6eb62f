"""For `status`: the tags, mirrors and changelogs that follow a branch, and how far behind they are.

Whoever is on call may not know the job's flags, so these are found from the table itself. A tag's clean snapshot names
the tag, a mirror has a branch that holds its files, and a changelog is named in a table property. Each is found for as
long as that trace exists, so dropping it is how a user retires one.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from eqdv.tables.actions.changelog.log import Changelog
from eqdv.tables.actions.changelog.record import ChangelogRecord, announced_logs
from eqdv.tables.actions.publish.hold import PREFIX, MirrorHold
from eqdv.tables.actions.publish.lag import Lags, Published, lags_of
from eqdv.tables.actions.publish.sources import PublishedFor, Source, is_published, seconds_behind
from eqdv.tables.actions.publish.tag import Tag
from eqdv.tables.catalogs.base import NoSuchTable
from eqdv.tables.catalogs.names import format_name
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.common.text import format_duration
from eqdv.tables.settings import Settings
from eqdv.tables.spec.metadata import MAIN, Metadata
from eqdv.tables.table import Table
from eqdv.transforms.changes.log import unlogged_commits

TAG, MIRROR, CHANGELOG = "tag", "mirror", "changelog"
# Without `--max-lag`, a follower is stale once it is this much further behind than the table's triggers explain.
_STALE_SECONDS = 3600.0


class Follower(NamedTuple):
    kind: str
    # None if it could not be loaded.
    published: Published | None
    # What ends it for good, once no job has its flag or property.
    how_to_retire: str
    # An error that keeps it from going on, which fails the status.
    error: EqdvError | None = None
    # Why eqdv could not look at one that nobody has asked about.
    warning: str | None = None

    @property
    def lag_seconds(self) -> float:
        return self.published.lag_seconds if self.published else 0.0


class Followers(NamedTuple):
    # Those that a flag or a property names come first, and then the others, the one furthest behind first.
    found: list[Follower]
    stale_after: float

    def shown(self, kind: str) -> Published | None:
        return next((each.published for each in self.found if each.kind == kind and each.published), None)

    @property
    def lag_seconds(self) -> float:
        return max((each.lag_seconds for each in self.found), default=0.0)

    @property
    def is_any_stale(self) -> bool:
        return self.lag_seconds > self.stale_after

    @property
    def error(self) -> EqdvError | None:
        return next((each.error for each in self.found if each.error), None)

    @property
    def warnings(self) -> Iterator[str]:
        for kind, published, how_to_retire, _, warning in self.found:
            if warning:
                yield warning
            if published and published.lag_seconds > self.stale_after:
                yield (
                    f"The {kind} {published.name} is {format_duration(published.lag_seconds)} behind. Check that a job "
                    f"with --{kind} or eqdv.{kind} is running. If nobody reads it any more, {how_to_retire}."
                )


def find_followers(
    table: Table, metadata: Metadata, given: Settings, polled: Lags, max_lag: float | None, now: float
) -> Followers:
    """`polled` has the tag and the mirror that flags or properties name. A flag turns off the search for its kind."""
    try:
        settings = given.for_table(metadata)
    except EqdvError:  # The poll has met the same error, and the status reports it.
        settings = Settings(target_branch=given.branches_for(metadata).target)
    branch, named, unnamed = settings.target, list[Follower](), list[Follower]()
    if polled.tag:
        named.append(_tag(polled.tag))
    if polled.mirror:
        named.append(_mirror(polled.mirror, MirrorHold.for_mirror(polled.mirror.name, branch)))
    if settings.changelog:
        named.append(_changelog(table, settings.changelog, branch, now))
    if given.tag is None:
        unnamed += _find_tags(table, metadata, branch, now)
    if given.mirror is None:
        unnamed += _find_mirrors(table, metadata, branch, polled.mirror, now)
    if given.changelog is None:
        known = {each.published.name for each in named if each.kind == CHANGELOG and each.published}
        unnamed += _find_changelogs(table, metadata, branch, known, now)
    unnamed = [each for each in unnamed if each not in named]
    waits = max(settings.after_age or 0.0, settings.min_gap or 0.0)
    stale_after = _STALE_SECONDS + waits if max_lag is None else max_lag
    return Followers([*named, *sorted(unnamed, key=lambda each: -each.lag_seconds)], stale_after)


def _tag(published: Published) -> Follower:
    return Follower(TAG, published, "drop the tag")


def _mirror(published: Published, hold: MirrorHold, warning: str | None = None) -> Follower:
    how = f"drop the mirror without a purge, and then the branch {hold.branch} and the tag {hold.tag}"
    return Follower(MIRROR, published, how, warning=warning)


def _changelog(table: Table, name: str, branch: str, now: float) -> Follower:
    follower = Follower(CHANGELOG, None, "drop the changelog")
    try:
        changelog = Changelog(table, name, branch)
        follower = follower._replace(published=changelog.status(state := changelog.load(), now))
        if state:
            unlogged_commits(changelog, state)
    except EqdvError as error:
        return follower._replace(error=error)
    return follower


def _find_tags(table: Table, metadata: Metadata, branch: str, now: float) -> Iterator[Follower]:
    for name, ref in metadata.refs.items():
        if ref["type"] == "tag" and not name.startswith(PREFIX):
            with suppress(EqdvError):  # The tag is a user's, or another branch's.
                if Tag(name, branch).shown(metadata) and (tag := lags_of(table, metadata, branch, name, None, now).tag):
                    yield _tag(tag)


def _find_mirrors(
    table: Table, metadata: Metadata, branch: str, named: Published | None, now: float
) -> Iterator[Follower]:
    """A mirror that cannot be loaded may have been dropped or renamed. It is at least as far behind as its hold."""
    for ref in metadata.refs:
        hold, head = MirrorHold(ref), metadata.snapshot(metadata.ref_id(ref))
        if not (ref.startswith(PREFIX) and metadata.refs[ref]["type"] == "branch" and head and is_published(head)):
            continue
        if (published_for := PublishedFor.of(head)) and published_for.branch != branch:
            continue
        name = ref.removeprefix(PREFIX).removesuffix("" if branch == MAIN else f"-of-{branch}")
        if named and (named.name == name or named.snapshot_id == head.id):
            continue
        lags = lags_of(table, metadata, branch, None, name, now)
        if lags.mirror and lags.mirror.snapshot_id is not None:
            yield _mirror(lags.mirror, hold)
            continue
        held = Published(name, head.id, Source.of(head).id, round(seconds_behind(metadata, branch, head, now), 3))
        problem = f"cannot be checked: {lags.error}" if lags.error else "has been dropped or renamed."
        yield _mirror(held, hold, f"The branch {ref} holds files for the mirror {name}, which {problem}")


def _find_changelogs(table: Table, metadata: Metadata, branch: str, known: set[str], now: float) -> Iterator[Follower]:
    for log in announced_logs(metadata):
        if (name := log.name) in known:
            continue
        try:
            record = ChangelogRecord.of(log.entry(table.catalog_table).load())
        except NoSuchTable:
            continue
        except EqdvError as error:
            yield Follower(CHANGELOG, None, "", warning=f"The changelog {name} cannot be checked: {error}")
            continue
        if record and (record.table_uuid, record.branch) == (metadata.uuid, branch):
            follower = _changelog(table, format_name(log.full_name(table.catalog_table)), branch, now)
            # A second registration of a table inherits the names of the first one's logs.
            if follower.published or record.table == table.name:
                yield follower
