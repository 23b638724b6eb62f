"""A run reports `nothing-to-do` exactly if it has changed no table."""

import pytest

from support.product import convert, eqdv
from support.simulation import Simulation


def run(table, *words):
    """The outcome and the commits of a run, after a check against the catalog. A second run must find nothing to do."""

    def once():
        catalog = table.warehouse.pyiceberg()
        before = {name: table.warehouse.load(".".join(name)).metadata_location for name in catalog.list_tables("db")}
        report = eqdv(table.warehouse, "convert", table.name, "--json", *words).json
        after = {name: table.warehouse.load(".".join(name)).metadata_location for name in catalog.list_tables("db")}
        assert (report["outcome"] == "committed") == (report["commits"] > 0) == (before != after)
        return report

    first = once()
    assert once()["outcome"] == "nothing-to-do"
    return first


@pytest.mark.parametrize("words", [("--tag", "clean"), ("--mirror", "db.clean")])
def test_publishing_an_append_only_table(table, words):
    report = run(table, *words)
    assert (report["commits"], report["snapshot_id"]) == (1, table.snapshot().id)
    assert report["actions"] == ["convert", "publish"]


def test_a_changelog_that_is_created_or_only_passes_over_a_compaction(table):
    assert run(table, "--changelog", "db.log")["events_logged"] == 0
    table.compact()
    assert run(table, "--changelog", "db.log")["commits"] == 1


def test_an_expiry(table):
    table.set_properties({"history.expire.max-snapshot-age-ms": 1, "eqdv.expire-after-snapshots": 1})
    assert run(table, "--expire")["commits"] == 1


@pytest.mark.slow
def test_a_mirror_that_is_created_again_without_a_commit_to_its_source(table):
    convert(table.warehouse, table, mirror="db.clean")
    table.warehouse.pyiceberg().drop_table("db.clean")
    assert run(table, "--mirror", "db.clean")["commits"] == 1


def test_a_stream_reports_each_publication_and_counts_it(table):
    job = Simulation(table.warehouse, table.name, settings={"tag": "clean"})
    assert [(report.actions, report.commits) for report in job.run_for(20)] == [(("publish",), 1)]
    table.append([(500, "new")])
    assert job.outcomes(20) == ["committed"]
    assert job.tally.summary().commits == 2
