"""Brings a changelog up to its source's head, by appending the change feed from the log's position."""

from collections.abc import Iterator
from contextlib import closing
from threading import Event

from eqdv.tables.actions.changelog.files import write_events
from eqdv.tables.actions.changelog.log import START_AGAIN, Changelog, LogState
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.memory import working_memory
from eqdv.tables.history import BEGINNING, ancestors
from eqdv.tables.settings import Settings
from eqdv.tables.spec.entries import Entry
from eqdv.tables.spec.metadata import Snapshot
from eqdv.transforms.changes.commits import FeedCommit, commit_range
from eqdv.transforms.changes.feed import ChangeFeed, FeedSettings

# A long backlog takes several appends, so that a kill loses little work.
_COMMITS_PER_APPEND = 256
# The writer gets one part in this many of the memory, beside the feed's buffers.
_WRITER_SHARE = 4


def catch_up(changelog: Changelog, state: LogState, settings: Settings, stop: Event) -> Iterator[int]:
    """Logs the commits that `state` shows, and yields the number of events in each of its own commits to the log."""
    last_number = state.source.last_sequence_number
    while not stop.is_set():
        unlogged_commits(changelog, state)  # A replaced table's schema must not reach the log.
        state = changelog.follow_schema(state)
        commits, head = unlogged_commits(changelog, state)
        if head is None or head.id == state.record.logged_snapshot_id:
            return
        through = head if len(commits) <= _COMMITS_PER_APPEND else commits[_COMMITS_PER_APPEND - 1].snapshot
        try:
            files = _write(changelog, state, commits[:_COMMITS_PER_APPEND], settings)
        except EqdvError as error:
            # Another job may have logged these commits, and then expired them.
            newer = changelog.load() if error.may_be_missing else None
            if newer is None or newer.record == state.record:
                raise
        else:
            if changelog.append(state, files, through):
                yield sum(entry.file.record_count for entry in files)
                if through is head:
                    return
        if (newer := changelog.load()) is None or newer.record.logged_sequence_number >= last_number:
            return
        state = newer


def unlogged_commits(changelog: Changelog, state: LogState) -> tuple[list[FeedCommit], Snapshot | None]:
    """The commits after the log's position, and the branch's head. Raises if some may be missing."""
    history, branch, logged = changelog.source.history(state.source), changelog.branch, state.record.logged_snapshot_id
    if logged == BEGINNING:
        # The log has no event yet. Other branches may have had commits, so the first one's number says nothing.
        lineage = list(ancestors(state.source, state.source.head(branch)))
        if not lineage:
            return [], None
        if history.parent_id(first := lineage[-1]) == BEGINNING:
            later, head = commit_range(history, branch, first.id, None)
            return [
                FeedCommit(0, None, first),
                *(commit._replace(ordinal=commit.ordinal + 1) for commit in later),
            ], head
    try:
        return commit_range(history, branch, state.record.resume_id(state.source) or logged, None)
    except EqdvError as error:
        if error.code != Code.SNAPSHOT_NOT_FOUND:
            raise
        place = "the table's first commit" if logged == BEGINNING else f"snapshot {logged}"
        raise EqdvError(
            error.code,
            f"The changelog {changelog.name} cannot go on from {place}, which is no longer in the history of {branch}: "
            f"the branch was rolled back or replaced, or another tool has expired that history. {START_AGAIN}.",
        ) from error


def _write(changelog: Changelog, state: LogState, commits: list[FeedCommit], settings: Settings) -> list[Entry]:
    if not commits:
        return []
    index_location = settings.location_for(state.source).index_location
    feed_settings = FeedSettings(index_location=index_location, memory_limit=settings.memory_limit)
    batches = ChangeFeed(changelog.source, state.source, feed_settings).batches(commits)
    with closing(batches):
        return write_events(changelog.table, state.log, batches, working_memory(settings.memory_limit) // _WRITER_SHARE)
