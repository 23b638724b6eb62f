"""The mirror, as a reader would find it at any moment."""

from support.jvm import iceberg
from support.oracle import Table
from support.publishing import MIRROR, SOURCE

_NAME = "catalog.TableIdentifier"


class Mirror:
    def __init__(self, world):
        self._world, self._table = world, Table(world.table.warehouse, MIRROR)
        self._shown = None

    @property
    def name(self):
        return self._table.name

    @property
    def snapshot_id(self):
        return self._shown

    def drop(self):
        self._table.warehouse.java.dropTable(iceberg(_NAME).parse(self.name), False)
        self._shown = None

    def rename(self, name):
        self._table.warehouse.java.renameTable(*map(iceberg(_NAME).parse, [self.name, name]))
        self._table.name = name

    def look(self):
        """Checks it, and returns the version that it shows."""
        world = self._world
        is_on = "eqdv.mirror" in world.metadata["properties"]
        if not is_on or not self._table.warehouse.java.tableExists(iceberg(_NAME).parse(self.name)):
            return None
        head = self._table.snapshot()
        assert head.id in world.clean, "the mirror shows another table's snapshot"
        version = world.clean[head.id]
        assert head.id in world.kept, "the source no longer holds the mirror's snapshot"
        if head.id != self._shown:
            order = list(world.clean)
            assert self._shown is None or order.index(self._shown) < order.index(head.id), "the mirror went back"
            assert int(head.summary[SOURCE]) == version.id, "the mirror names another snapshot"
            assert self._table.rows() == sorted(version.rows), "wrong rows in the mirror"
            world.counts["mirrors created"] += self._shown is None
            self._shown = head.id
            world.counts["mirror moves"] += 1
            world.tell(f"    the mirror shows {world.name(head.id)}")
        return version
