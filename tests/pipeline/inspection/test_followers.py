"""`status` finds the tag, the mirror and the changelog without the job's flags."""

from functools import partial

import pytest

from eqdv.pipeline.inspection import status as statuses
from eqdv.tables.settings import Settings
from eqdv.tables.table import TableRef
from support.clocks import Jumping
from support.fleet import with_backlog
from support.jvm import iceberg
from support.product import convert, eqdv

KINDS = {"tag": "clean", "mirror": "db.clean", "changelog": "db.log"}


def two_hours_later(table, **settings):
    ref = TableRef(table.name, table.warehouse.name, table.warehouse.properties, clock=Jumping().advance(7200))
    return statuses.status(ref.open(), Settings(**settings))


def drop(warehouse, name):
    warehouse.java.dropTable(iceberg("catalog.TableIdentifier").parse(name), False)


def test_each_is_stale_until_it_is_dropped_and_a_users_tag_never_is(warehouse):
    table, later = with_backlog(warehouse, "db.t"), two_hours_later
    table.create_tag("audit")
    convert(warehouse, table, **KINDS)
    current = later(table)
    assert (current.outcome, current.warnings) == ("ok", ())
    assert {kind: getattr(current, kind).name for kind in KINDS} == KINDS

    table.append([(4, "d")])
    stale = later(table)
    assert (stale.outcome, stale.lag_seconds) == ("stale", pytest.approx(7200, abs=300))
    assert [warning.partition(" is 2h")[0] for warning in sorted(stale.warnings)] == sorted(
        f"The {kind} {name}" for kind, name in KINDS.items()
    )
    assert later(table, **dict.fromkeys(KINDS, "")).outcome == "ok"
    alert = eqdv(warehouse, "status", "db.*", "--max-lag", "1ms")
    assert (alert.status, "tag behind, mirror behind, changelog behind" in alert.stdout) == (4, True)

    drop(warehouse, "db.log")
    drop(warehouse, "db.clean")
    table.java.manageSnapshots().removeTag("clean").commit()
    held = later(table)
    assert (held.outcome, held.tag, held.changelog) == ("stale", None, None)
    assert "eqdv-mirror-db.clean holds files for the mirror db.clean, which has been dropped" in held.warnings[0]
    table.java.manageSnapshots().removeBranch("eqdv-mirror-db.clean").commit()
    assert (later(table).outcome, later(table).warnings) == ("ok", ())


@pytest.mark.slow
def test_only_those_of_the_target_branch_count_and_a_forgotten_tag_counts_beside_the_configured_one(warehouse):
    table = with_backlog(warehouse, "db.t")
    run = partial(convert, warehouse, table)
    table.create_branch("other")
    run(target_branch="other", **KINDS)
    run(tag="old")
    table.append([(4, "d")])
    table.set_properties({"eqdv.tag": "new"})
    run()
    main, other = two_hours_later(table), two_hours_later(table, target_branch="other")
    assert (main.outcome, main.tag.name, main.mirror, main.changelog) == ("stale", "new", None, None)
    assert [warning[:14] for warning in main.warnings] == ["The tag old is"]
    assert (other.outcome, {kind: getattr(other, kind).name for kind in KINDS}) == ("ok", KINDS)
