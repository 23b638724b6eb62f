"""Taking turns with Iceberg's own Flink converter on one staging branch."""

import pytest

from support.engines.iceberg_flink import flink_converter
from support.staging import KEY, STAGING, assert_promotes_nothing, command, new_table, promote, stage

pytestmark = pytest.mark.engines


def test_each_converter_goes_on_where_the_other_stopped(warehouse, tmp_path):
    table = new_table(warehouse)
    command(table, "init")
    expected = {1: "a", 2: "a", 3: "a"}

    def write(key, value):
        """The plain insert would show if it were promoted twice."""
        table.append([(key, value)], **STAGING)
        stage(table, (1, value))
        expected.update({key: value, 1: value})

    def check():
        assert table.rows() == sorted(expected.items())
        assert not table.equality_deletes()

    def run_flink(name):
        """A fresh job each time: one that kept its index would take eqdv's commits for its own, and miss their rows."""
        catalog = warehouse.pyiceberg()
        with flink_converter(tmp_path / name, catalog, table.name, KEY, staging_branch="staging", heap="1g") as flink:
            assert len(flink.convert(timeout=300).cycles) == 2
        check()

    write(4, "eqdv")
    promote(table)
    command(table, "trim")
    write(5, "flink")
    run_flink("first")

    table.compact()
    write(6, "eqdv again")
    assert promote(table).data_files_promoted == 2
    check()

    assert command(table, "init")["outcome"] == "moved"
    write(7, "flink again")
    run_flink("second")
    assert_promotes_nothing(table)
