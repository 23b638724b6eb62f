"""A sorted compaction of several partitions on a runner's workers."""

from random import Random

from support.compaction import seen
from support.sorting import check_claims, set_sort_order

PARTITIONS = 4


def check_sorted_compaction(warehouse, start):
    """`start` is given the table's name, and returns the launcher of its compaction."""
    schema = {"id": "long", "part": "int", "v": "string"}
    table = warehouse.create("db.sorted", schema, partition_by=["part"], version=3)
    order_id, keys = set_sort_order(table, "truncate[2](v) desc", "id"), Random(0).sample(range(1000), 1000)
    for commit in range(5):
        table.append([(key, key % PARTITIONS, f"v{key % 7}") for key in keys[commit::5]])
    table.delete_positions({file: [0, 3] for file in table.data_files()})
    before = seen(table)
    with start(table.name) as launcher:
        report = launcher.report()
        assert launcher.exit_status(120) == 0, report
    assert (report["groups_committed"], report["rows_dropped"]) == (PARTITIONS, 2 * 5 * PARTITIONS), report
    assert (seen(table), len(table.data_files()), check_claims(table)) == (before, PARTITIONS, {order_id})


def sort_on(runner, warehouse):
    check_sorted_compaction(warehouse, lambda name: runner.launch("compact", name, "--verify"))
