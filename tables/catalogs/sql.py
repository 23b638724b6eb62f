"""The SQL catalog, which Java calls the JDBC catalog.

Each write is one statement that commits by itself. A transaction would hold the row's lock until its COMMIT, and so
block the table's writers for as long as this process was frozen.
"""

import math
from functools import partial
from typing import Any

from pyiceberg.catalog.sql import IcebergTables, SqlCatalog
from sqlalchemy import Connection, Engine, and_, event, false, func, insert, select, update
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from eqdv.tables.catalogs.base import CommitConflict, CommitRefused, NoSuchTable
from eqdv.tables.catalogs.metastore import MetastoreTable
from eqdv.tables.catalogs.names import Identifier
from eqdv.tables.catalogs.timeouts import Timeouts
from eqdv.tables.common.clock import Clock
from eqdv.tables.common.errors import Code
from eqdv.tables.spec.metadata import Metadata

# SQLite's busy timeout, and a serialization failure under PostgreSQL's stricter isolation levels.
_CONTENTION = ("database is locked", "could not serialize")
# How PostgreSQL and MySQL say that a statement never got the row.
_LOCK_TIMEOUTS = ("lock timeout", "Lock wait timeout")
_AUTOCOMMIT = "AUTOCOMMIT"


class SqlClient(SqlCatalog):
    def _init_catalog(self) -> None:
        """Adds the timeouts. PyIceberg has no other hook between creating the engine and its first statement."""
        self._timeouts = Timeouts.of(self.properties)
        event.listen(self.engine, "do_connect", self._limit_connection)
        if self.engine.name == "postgresql":
            event.listen(self.engine, "begin", self._limit_statements)
        self.engine.connect().close()  # PyIceberg takes a database that it can't reach for an empty one.
        super()._init_catalog()

    def _limit_connection(self, _dialect: Any, _record: Any, _arguments: Any, settings: dict[str, Any]) -> None:
        """Sets the driver's timeouts, unless the uri does. SQLite waits five seconds for a lock by itself."""
        short, long = map(math.ceil, self._timeouts)
        # The statement timeout runs on the server, so a server that has vanished needs TCP's.
        libpq = {"connect_timeout": short, "keepalives_idle": short, "tcp_user_timeout": long * 1000}
        mysql = {"connect_timeout": short, "read_timeout": long, "write_timeout": long}
        by_driver = {"psycopg": libpq, "psycopg2": libpq, "pg8000": {"timeout": long}}
        by_driver |= {"pymysql": mysql, "mysqldb": mysql}
        settings |= by_driver.get(self.engine.driver, {}) | settings

    def _limit_statements(self, connection: Connection) -> None:
        """Sets the timeouts for each transaction, because PgBouncer takes no options at the start, and shares sessions.

        The second one ends the transaction of a frozen process, whose read would otherwise block changes of the schema.
        """
        if connection.get_execution_options().get("isolation_level") != _AUTOCOMMIT:
            limit = math.ceil(self._timeouts.long * 1000)
            settings = (f"SET LOCAL {name}_timeout = {limit}" for name in ("statement", "idle_in_transaction_session"))
            connection.exec_driver_sql("; ".join(settings))


class SqlTable(MetastoreTable):
    def __init__(self, catalog: SqlCatalog, identifier: Identifier, clock: Clock) -> None:
        super().__init__(catalog, identifier, clock)
        self._row_for = partial(catalog._create_table_row, ".".join(identifier[:-1]), identifier[-1])
        self._catalog = catalog
        self._row = and_(
            IcebergTables.catalog_name == catalog.name,
            IcebergTables.table_namespace == ".".join(identifier[:-1]),
            IcebergTables.table_name == identifier[-1],
        )

    @property
    def _engine(self) -> Engine:
        """The catalog's engine, which is replaced when its credentials are renewed."""
        return self._catalog.engine

    @property
    def _autocommit(self) -> Engine:
        return self._engine.execution_options(isolation_level=_AUTOCOMMIT)

    def read_pointer(self) -> str:
        with self._engine.connect() as connection:
            location = connection.scalar(select(IcebergTables.metadata_location).where(self._row))
        if location is None:
            raise NoSuchTable
        return str(location)

    def pointers_into(self, folder: str) -> dict[Identifier, str]:
        """One database may hold several catalogs, and this looks in all of them."""
        path = f"/{folder.rpartition(':')[2].strip('/')}/"  # The scheme has several spellings.
        columns = (IcebergTables.catalog_name, IcebergTables.table_namespace, IcebergTables.table_name)
        pointer = IcebergTables.metadata_location
        query = select(*columns, pointer).where(~self._row, pointer.contains(path, autoescape=True))
        try:
            with self._engine.connect() as connection:
                rows = connection.execute(query).all()
        except SQLAlchemyError as error:
            raise self.failure(error) from error
        return {(catalog, *namespace.split("."), name): str(location) for catalog, namespace, name, location in rows}

    def create_entry(self, metadata: Metadata) -> None:
        with self._autocommit.connect() as connection:
            connection.execute(insert(IcebergTables).values(**self._row_for(metadata.location)))

    def describe(self, metadata: Metadata) -> None:
        """The SQL catalog does not list a table's columns."""

    def rehearse(self, base: Metadata) -> None:
        """Sends an update that matches no row. The database checks the rights all the same."""
        statement = update(IcebergTables).where(false()).values(metadata_location=IcebergTables.metadata_location)
        try:
            with self._autocommit.connect() as connection:
                connection.execute(statement)
        except SQLAlchemyError as error:
            raise self.failure(error) from error

    def move_pointer(self, old: str, new: str) -> None:
        statement = (
            update(IcebergTables)
            .where(self._row, IcebergTables.metadata_location == old)
            .values(metadata_location=new, previous_metadata_location=old)
        )
        if self._engine.name == "postgresql":
            # With no transaction to set a timeout in, the statement limits its own wait for the row.
            limit = math.ceil(Timeouts.of(self.catalog.properties).long * 1000)
            statement = statement.where(func.set_config("lock_timeout", str(limit), True).is_not(None))
        is_sent = False
        try:
            with self._autocommit.connect() as connection:
                is_sent = True
                if connection.execute(statement).rowcount != 1:
                    raise CommitConflict
        except SQLAlchemyError as error:
            if any(words in str(error) for words in _CONTENTION):
                raise CommitConflict from error
            if is_sent and isinstance(error, DBAPIError) and error.connection_invalidated:
                raise
            failure = self.failure(error)
            if not is_sent or failure.code == Code.ACCESS_DENIED or any(w in str(error) for w in _LOCK_TIMEOUTS):
                raise failure from error
            # The statement includes its commit. A proxy or a replicated database may report an error after that.
            raise CommitRefused(failure, [new]) from error
