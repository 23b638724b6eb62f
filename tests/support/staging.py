"""Tables with a staging branch, and the ways in which tests come between a promotion's steps."""

import contextlib
import json
import re
import shlex
from unittest import mock

from eqdv.tables.actions.convert.converter import Converter
from eqdv.tables.catalogs.metastore import MetastoreTable
from support.product import convert, eqdv

MARKER = "equality-convert-staging-snapshot"
KEY = ["id"]
STAGING = {"branch": "staging"}


def new_table(warehouse, rows=((1, "a"), (2, "a"), (3, "a")), *, name="db.t", version=3, **options):
    table = warehouse.create(name, {"id": "long", "v": "string"}, version=version, **options)
    if rows:
        table.append(rows)
    return table


def staged_table(warehouse, *arguments, **options):
    """Its branch is made by Java, so it has no retention and no record of progress."""
    table = new_table(warehouse, *arguments, **options)
    table.create_branch("staging")
    return table


def stage(table, *rows, **options):
    return table.upsert(KEY, rows, branch="staging", **options)


def promote(table, **options):
    report = convert(table.warehouse, table, staging_branch="staging", **options)
    assert not table.equality_deletes(options.get("target_branch"))
    return report


def command(table, name, *words):
    """The JSON of an `eqdv staging` command that must succeed."""
    run = eqdv(table.warehouse, "staging", name, table.name, "--json", *words)
    assert run.status == 0, run.stderr
    return run.json


def obstacle(table, code, *words):
    """The message of a promotion that must fail with this code, and leave no trace."""
    before = table.metadata_location, table.warehouse.files()
    run = eqdv(table.warehouse, "convert", table.name, "--staging-branch", "staging", "--json", *words)
    assert (run.status, run.json.get("error", {}).get("code")) == (1, code), run.stdout
    assert (table.metadata_location, table.warehouse.files()) == before
    return run.json["error"]["message"]


def follow(table, message, which, **placeholders):
    """Runs the command in the message that starts with `which`, as a person would paste it."""
    (line,) = re.findall(rf"`eqdv ({which} [^`]*)`", message)
    words = [placeholders.get(word, word) for word in shlex.split(line)]
    run = eqdv(table.warehouse, *words)
    assert run.status == 0, run.stderr
    return run.stdout


def expire(table, *, keep_staged):
    """Expires all but the target's head, and the newest `keep_staged` snapshots of the staging branch."""
    manage = table.java.manageSnapshots()
    manage.setMaxSnapshotAgeMs("staging", 1).setMinSnapshotsToKeep("staging", keep_staged).commit()
    table.expire()


def history(table, branch="main"):
    """Newest first, up to the first snapshot that has expired."""
    by_id = {snapshot.id: snapshot for snapshot in table.snapshots()}
    snapshot = table.snapshot(branch)
    while snapshot:
        yield snapshot
        snapshot = by_id.get(snapshot.parent)


def flink_checkpoint(table, branch, job, operator):
    """The last checkpoint that a Flink sink would find committed, or -1."""
    for summary in (snapshot.summary for snapshot in history(table, branch)):
        is_ours = summary.get("flink.job-id") == job and summary.get("flink.operator-id", operator) == operator
        if is_ours and "flink.max-committed-checkpoint-id" in summary:
            return int(summary["flink.max-committed-checkpoint-id"])
    return -1


def last_mark(table, branch, key, where=None):
    """The newest value of a summary key, among the snapshots whose summaries have the entries of `where`."""
    summaries = (snapshot.summary for snapshot in history(table, branch))
    return next((s[key] for s in summaries if key in s and (where or {}).items() <= s.items()), None)


def appended_since(table, start):
    """The data files that Java's incremental scan of main finds."""
    with contextlib.closing(table.java.newIncrementalAppendScan().fromSnapshotExclusive(start.id).planFiles()) as tasks:
        return {str(task.file().location()) for task in tasks}


def kafka_offsets(table, branch, key):
    """The control topic offsets that Kafka Connect would find committed."""
    return next((json.loads(s.summary[key]) for s in history(table, branch) if key in s.summary), {})


@contextlib.contextmanager
def between_plan_and_commit(action):
    """Runs `action` once, when the first plan has been resolved."""
    commit, actions = Converter.commit, [action]

    def interrupted(converter):
        if actions:
            actions.pop()()
        return commit(converter)

    with mock.patch.object(Converter, "commit", interrupted):
        yield
    assert not actions


@contextlib.contextmanager
def before_the_swap(action):
    """Runs `action` once, after eqdv has read the table and written its files."""
    swap, actions = MetastoreTable.swap, [action]

    def interrupted(*arguments):
        if actions:
            actions.pop()()
        return swap(*arguments)

    with mock.patch.object(MetastoreTable, "swap", interrupted):
        yield
    assert not actions


def forget_target(table, keep_staged):
    """Leaves no file name and no summary on the target to tell what has been promoted."""
    table.compact()
    table.append([])
    expire(table, keep_staged=keep_staged)
    assert [MARKER in snapshot.summary for snapshot in history(table)] == [False]


def promote_as_flink(table, staged):
    """An insert-only snapshot, with the one summary key that Flink's converter sets."""
    append = table.java.newAppend().set(MARKER, str(staged.id))
    for file in table.data_files(staged):
        if file.sequence_number == staged.sequence_number:
            append.appendFile(file.java)
    append.commit()


def assert_promotes_nothing(table):
    """The target stays where it is. The run reports a commit only if it has renewed the record of its progress."""
    head, location = table.snapshot(), table.metadata_location
    report = promote(table)
    assert (table.snapshot(), report.snapshot_id) == (head, None)
    assert report.outcome == ("nothing-to-do" if table.metadata_location == location else "committed")
