import pytest

from eqdv.tables.common.batching import batches_within


@pytest.mark.parametrize(
    ("sizes", "most_items", "expected"),
    [
        ([], None, []),
        ([4, 6, 1], None, [[4, 6], [1]]),
        ([11, 1, 20, 0], None, [[11], [1], [20], [0]]),
        ([1, 1, 1, 9, 1], 2, [[1, 1], [1, 9], [1]]),
    ],
)
def test_only_a_single_item_passes_the_limits(sizes, most_items, expected):
    assert list(batches_within(sizes, lambda size: size, 10, most_items)) == expected
