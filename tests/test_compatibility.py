"""Programs that were written for a release keep working, and today's code carries on from each release's tables."""

import contextlib
import functools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version as Number

from support import expiry, release
from support.oracle import SqliteWarehouse
from support.product import start_eqdv
from support.publishing import HOLD, MIRROR, TAG, assert_shows, begin_replace
from support.staging import new_table, stage

pytestmark = pytest.mark.slow

# Their values differ from run to run, so only their presence and their types are compared.
VARYING = re.compile(r"second|snapshot_id|through|bytes|_at$|until|message|reason|file$|path|warnings")


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """A function from a release's number to the release, which is installed when it is first asked for."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(number):
            variables = release.install(tmp_path_factory.mktemp("release"), number)
            return stack.enter_context(contextlib.closing(release.Version(variables)))

        yield start


@pytest.fixture(params=release.RELEASES)
def released(releases, request):
    return releases(request.param)


@pytest.fixture(scope="module")
def today():
    with contextlib.closing(release.Version({})) as version:
        yield version


def done(version, table, command, *words):
    run = version(table.warehouse, *command.split(), table.name, "--json", *words)
    assert run.status == 0, run.stderr
    return run.json


def test_today_has_a_newer_version_number(released, today):
    assert released.surface["file"].startswith(released.variables["PYTHONPATH"])
    assert Number(today.surface["version"]) > Number(released.surface["version"])


@pytest.mark.parametrize("part", ["flags", "arguments", "options", "errors", "outcomes"])
def test_all_that_was_released_is_still_there(released, today, part):
    assert released.surface[part]
    assert set(released.surface[part]) - set(today.surface[part]) == set()


@pytest.mark.parametrize("version", [2, 3])
def test_today_carries_on_from_a_conversion_a_tag_and_a_pause(released, today, warehouse, version):
    table = new_table(warehouse, version=version)
    table.upsert(["id"], [(1, "b")])
    first = done(released, table, "convert", "--tag", "clean")["snapshot_id"]
    tagged = table.snapshot("clean")
    until = done(released, table, "pause", "--for", "1h")["paused_until"]
    table.upsert(["id"], [(2, "c")])
    rows = table.rows()

    status = done(today, table, "status")
    assert (status["paused_until"], status["last_conversion"]["snapshot_id"]) == (until, first)
    assert done(today, table, "verify")["snapshot_id"] == first
    assert done(today, table, "convert", "--tag", "clean")["outcome"] == "paused"
    assert table.snapshot("clean") == tagged
    done(today, table, "resume")
    assert done(today, table, "convert", "--tag", "clean", "--verify")["rows_deleted"] == 1
    done(today, table, "compact", "--rewrite-all")
    done(today, table, "expire", "--older-than", "0s", "--retain-last", "1", "--yes")
    assert (table.rows(), table.rows("clean")) == (rows, rows)
    assert table.equality_deletes() == table.equality_deletes("clean") == []


@pytest.mark.parametrize("erased", [False, True], ids=["with history", "with the property alone"])
def test_today_promotes_from_where_the_release_stopped(released, today, warehouse, erased):
    table = new_table(warehouse)
    done(released, table, "staging init")
    stage(table, (1, "b"), (4, "b"))
    assert done(released, table, "convert", "--staging-branch", "staging")["data_files_promoted"] == 1
    done(released, table, "staging trim")
    if erased:
        table.append([])
        table.expire()
    stage(table, (4, "c"))

    assert done(today, table, "convert", "--staging-branch", "staging", "--verify")["data_files_promoted"] == 1
    assert table.rows() == [(1, "b"), (2, "a"), (3, "a"), (4, "c")]
    assert done(today, table, "convert", "--staging-branch", "staging")["outcome"] == "nothing-to-do"


def test_today_moves_the_tag_that_release_0_2_put_on_a_version_1_table(releases, today, warehouse):
    table = new_table(warehouse, version=1)
    done(releases("0.2"), table, "convert", "--tag", TAG)
    head = table.append([(4, "b")])
    done(today, table, "convert", "--tag", TAG)
    assert table.snapshot(TAG) == head


def test_today_tells_the_tag_of_a_release_from_a_users_and_from_another_branchs(released, today, warehouse):
    table = new_table(warehouse)
    table.create_branch("audit")
    table.upsert(["id"], [(1, "b")])
    done(released, table, "convert", "--tag", TAG)
    table.upsert(["id"], [(2, "c")])
    table.create_tag("theirs")
    refs = table.metadata()["refs"]
    for words in (["--tag", "theirs"], ["--tag", TAG, "--target-branch", "audit"]):
        assert today(warehouse, "convert", table.name, "--json", *words).json["error"]["code"] == "configuration"
    assert table.metadata()["refs"] == refs


@pytest.mark.parametrize("name", [MIRROR, "reports.t"])
def test_today_carries_on_from_a_mirror_of_release_0_2(releases, today, warehouse, name):
    table = new_table(warehouse)
    table.set_properties({"eqdv.tag": TAG, "eqdv.mirror": name})
    warehouse.pyiceberg().create_namespace("reports")
    for checkpoint in (1, 2):
        sink = {"flink.job-id": "job", "flink.max-committed-checkpoint-id": checkpoint}
        table.upsert(["id"], [(1, f"c{checkpoint}")], summary=sink)
        done(releases("0.2"), table, "convert")
    mirror = warehouse.load(name)
    identity = mirror.metadata()["table-uuid"]

    assert done(today, table, "status")["mirror"]["snapshot_id"] == mirror.snapshot().id
    twin = warehouse.register("db.test", table.metadata_location)
    assert "second registration" in today(warehouse, "convert", twin.name).stderr
    warehouse.pyiceberg().drop_table(twin.name)
    table.upsert(["id"], [(2, "c")])
    done(today, table, "convert")
    assert_shows(mirror, table.snapshot(), table.rows())
    assert (mirror.metadata()["table-uuid"], table.snapshot(TAG).id) == (identity, mirror.snapshot().id)
    assert table.snapshot(TAG).summary["flink.max-committed-checkpoint-id"] == "2"


def test_a_mirror_of_release_0_2_does_not_shorten_the_retention_of_a_replaced_source(releases, today, warehouse):
    table = new_table(warehouse)
    table.upsert(["id"], [(1, "b")])
    done(releases("0.2"), table, "convert", "--mirror", MIRROR)
    assert table.metadata()["refs"][HOLD]["max-snapshot-age-ms"] == 1
    history = expiry.rows_of_snapshots(table)
    begin_replace(table).commitTransaction()

    assert done(today, table, "expire")["snapshots_expired"] == 0
    done(today, table, "convert", "--mirror", MIRROR)
    table.java.expireSnapshots().commit()
    assert history.items() <= expiry.rows_of_snapshots(table).items()
    assert warehouse.load(MIRROR).rows() == []


def test_today_carries_on_from_the_index_compaction_and_expiry_of_release_0_2(releases, today, warehouse, tmp_path):
    table, index = new_table(warehouse), ["--index-location", tmp_path / "index"]
    table.append([(4, "a"), (5, "a")])
    table.upsert(["id"], [(1, "b")])
    done(releases("0.2"), table, "convert", *index)
    compaction = done(releases("0.2"), table, "compact", "--rewrite-all")["snapshot_id"]
    assert done(today, table, "verify")["snapshot_id"] == compaction
    expired = done(releases("0.2"), table, "expire", "--older-than", "0s")["snapshots_expired"]
    assert list((tmp_path / "index").rglob("*.*"))

    events = done(today, table, "history")["events"]
    assert [event["snapshots_expired"] for event in events if event["action"] == "expire"] == [expired]
    table.upsert(["id"], [(1, "c"), (4, "c")])
    lineage = table.lineage()
    assert done(today, table, "convert", "--verify", *index)["rows_deleted"] == 2
    done(today, table, "compact", "--rewrite-all", "--verify")
    done(today, table, "expire", "--older-than", "0s")
    assert (table.lineage(), table.equality_deletes()) == (lineage, [])
    assert [event["action"] for event in done(today, table, "history")["events"]].count("expire") == 2


def script(table, metrics):
    """Commands with every released flag but the stream's, and the writer's commits between them."""
    table.upsert(["id"], [(1, "b")])
    yield "status db.t --max-lag 1h --target-branch main --catalog default"
    yield "status 'db.*' --max-lag 0s"
    yield "status db.missing"
    yield "convert db.t --shards none"
    yield "convert db.t --target-branch missing"
    yield "convert db.t --after-commits 9 --after-delete-files 9 --after-delete-rows 9k --after-age 1h"
    yield "convert 'db.*' --opted-in"
    yield "convert db.t --dry-run --verify"
    yield f"convert db.t --until-clean --tag clean --shards 2 --max-delete-rows 1k --metrics-file {metrics}"
    yield "verify db.t"
    yield f"verify db.t --snapshot {table.snapshot().id}"
    yield "peek db.t id=1 --limit 5"
    yield "peek db.t id=77"
    table.upsert(["id"], [(2, "b")])
    yield "convert db.t --min-gap 1h"
    yield "pause db.t --for 30m"
    yield "convert db.t"
    yield "status db.t"
    yield "resume db.t --all"
    yield "pause db.t"
    yield "pause db.t --lease 1m -- sh -c 'exit 7'"
    yield "upgrade db.t"
    yield "upgrade db.t --yes"
    yield "upgrade db.t --yes"
    yield "convert 'db.*' --jobs 2 --table-timeout 5m -- --runner=DirectRunner"
    yield "staging init db.t --staging-branch staging --keep 3d"
    first, second = stage(table, (3, "b")), stage(table, (3, "c"))
    yield "status db.t --staging-branch staging"
    yield f"convert db.t --staging-branch staging --through-snapshot {first.id}"
    yield f"staging skip db.t --through {second.id} --dry-run"
    yield f"staging skip db.t --through {second.id}"
    yield "staging trim db.t"
    yield "staging trim db.t"


def differences(then, now, name=""):
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from differences(value, now[key], f"{name}.{key}") if key in now else [f"{name}.{key} is gone"]
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for pair in zip(then, now, strict=True):
            yield from differences(*pair, name)
    elif kind(then) != kind(now) or (then != now and not VARYING.search(name.rpartition(".")[2])):
        yield f"{name} was {then!r}, and is {now!r}"


def kind(value):
    return float if type(value) is int else type(value)


def metric_names(path):
    return set(re.findall(r"^# TYPE (.*)", path.read_text(), re.MULTILINE))


def test_each_command_gives_the_same_status_and_fields(released, today, tmp_path):
    def play(version, folder):
        with SqliteWarehouse(folder) as warehouse:
            table, runs = new_table(warehouse, version=2), []
            for line in script(table, folder / "metrics"):
                words = shlex.split(line)
                words.insert(words.index("--") if "--" in words else len(words), "--json")
                runs.append((line, version(warehouse, *words)))
            return runs, table.rows(), metric_names(folder / "metrics")

    then, rows, metrics = play(released, tmp_path / "released")
    now, rows_now, metrics_now = play(today, tmp_path / "today")

    assert {run.status for _, run in then} == {0, 1, 2, 4, 7}
    pairs = [(line, a, b) for (line, a), (_, b) in zip(then, now, strict=True)]
    assert [(line, a.status, b.status) for line, a, b in pairs if a.status != b.status] == []
    # The release printed no JSON for a wrong command line.
    pairs = [(line, a, b) for line, a, b in pairs if a.stdout]
    # The changelog has these changes: a trim keeps the target's files, a conversion has a prelude, and `status` finds
    # the tag without a flag.
    intended = [("staging trim db.t", ".data_files_released was 5, and is 1")]
    if released.surface["version"].startswith("0.2"):
        intended[:0] = [
            ("status db.t", ".tag was None, and is {'name': 'clean'"),
            ("status db.t", ".snapshots.count was 5, and is 6"),
            ("status db.t --staging-branch staging", ".tag was None, and is {'name': 'clean'"),
            ("status db.t --staging-branch staging", ".snapshots.count was 8, and is 10"),
        ]
    found = [(line, text) for line, a, b in pairs for text in differences(a.json_lines, b.json_lines)]
    assert [(line, text.partition(", 'snapshot_id'")[0]) for line, text in found] == intended
    assert rows_now == rows
    assert metrics
    assert metrics - metrics_now == set()


@pytest.mark.parametrize("words", ["stream --poll-interval 50ms --max-failures 3", "convert --every 1s"])
def test_a_long_run_reports_the_same_and_ends_on_sigterm(released, tmp_path, words):
    def first_report(variables, folder):
        with SqliteWarehouse(folder) as warehouse:
            new_table(warehouse).upsert(["id"], [(1, "b")])
            env = os.environ | warehouse.env | variables
            with start_eqdv(warehouse, *words.split(), "db.t", "--json", env=env) as job:
                report = json.loads(job.stdout.readline())
                job.terminate()
                job.communicate(timeout=60)
            return report, job.returncode

    then, now = first_report(released.variables, tmp_path / "released"), first_report({}, tmp_path / "today")
    assert then[0]["outcome"] == "committed"
    assert list(differences(list(then), list(now))) == []


@pytest.mark.parametrize(("number", "page", "count"), [("0.1", "reference.md", 2), ("0.2", "python.md", 4)])
def test_the_released_manuals_python_examples_run(releases, tmp_path, number, page, count):
    manual = Path(releases(number).variables["PYTHONPATH"]).parent / "source/docs" / page
    examples = re.findall(r"^```python\n(.*?)^```", manual.read_text(), re.MULTILINE | re.DOTALL)
    with SqliteWarehouse(tmp_path, name="prod") as prod:
        table = new_table(prod, name="shop.orders")
        assert len(examples) == count
        for example in examples:
            table.upsert(["id"], [(1, "b")])
            subprocess.run([sys.executable, "-c", example], env=os.environ | prod.env, check=True, timeout=180)
            assert (table.rows(), table.equality_deletes()) == ([(1, "b"), (2, "a"), (3, "a")], [])
