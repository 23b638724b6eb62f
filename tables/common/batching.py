"""Divides items into consecutive batches of a limited size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches_within(
    items: Iterable[T], size_of: Callable[[T], int], most_size: int, most_items: int | None = None
) -> Iterator[list[T]]:
    """The items in their order, in batches that are as full as the limits allow.

    A batch is larger than `most_size` only if it has a single item.
    """
    batch, total = list[T](), 0
    for item in items:
        size = size_of(item)
        if batch and (total + size > most_size or len(batch) == most_items):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
