"""The forecast of the metadata file's size, and the warning before an upgrade."""

import time
from types import SimpleNamespace

import pytest

from eqdv.pipeline.inspection.growth import forecast_metadata
from eqdv.pipeline.inspection.status import status
from eqdv.tables.settings import Settings
from support.expiry import opened, upsert_as_flink
from support.oracle import local_path
from support.product import eqdv


def test_the_forecast_follows_the_rate_and_the_retention_and_its_command_fixes_it(warehouse):
    table = warehouse.create("db.t", {"id": "long"})
    for key in range(12):
        table.append([(key,)])
    size, in_an_hour = local_path(table.metadata_location).stat().st_size, time.time() + 3600
    ours = opened(table)
    assert status(ours, Settings()).metadata_file.forecast_bytes is None

    report = status(ours, Settings(), now=in_an_hour)
    assert (report.outcome, report.warnings) == ("ok", ())
    assert report.metadata_file.snapshots_per_hour == pytest.approx(12, rel=0.05)
    assert 0.6 * 120 * size < report.metadata_file.forecast_bytes < 120 * size

    table.set_properties({"eqdv.expire-older-than": "100d"})
    (warning,) = status(ours, Settings(), now=in_an_hour).warnings
    assert "slows every commit" in warning

    catalog = SimpleNamespace(properties={"uri": "https://biglake.googleapis.com/iceberg/v1/restcatalog"})
    hosted = SimpleNamespace(catalog_table=SimpleNamespace(catalog=catalog))
    file = forecast_metadata(hosted, ours.load(), 1000 * in_an_hour)
    assert (file.exceeds_catalog_limit, "BigLake accepts about 1MB" in file.warning) == (True, True)
    assert eqdv(warehouse, *file.remedy.split()[1:]).status == 0
    file = forecast_metadata(hosted, ours.load(), 1000 * in_an_hour)
    assert (file.forecast_bytes, file.exceeds_catalog_limit, file.warning) == (1 << 20, False, None)


@pytest.mark.parametrize(("has_expired", "harm"), [(False, "will keep growing"), (True, "the job will fail")])
def test_upgrade_warns_of_flinks_sink_before_it_changes_anything(warehouse, has_expired, harm):
    table = warehouse.create("db.t", {"id": "long", "v": "string"}, version=2)
    for _ in range(2):
        upsert_as_flink(table)
    if has_expired:
        table.expire()
    run = eqdv(warehouse, "upgrade", table.name)
    assert ("the Flink job job" in run.stderr, harm in run.stderr) == (True, True)
    assert table.metadata()["format-version"] == 2
