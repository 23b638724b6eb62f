"""A sorted compaction whose groups are rewritten and committed in other processes than the one that planned them."""

import sys

import pytest

from support.engines.beam_runners import Runner
from support.engines.network import private_network
from support.engines.sorting import check_sorted_compaction

pytestmark = pytest.mark.engines

# The command line refuses a local runner with several workers, so this builds the pipeline itself.
ON_TWO_PROCESSES = """
import pathlib, sys
import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner.fn_runner import FnApiRunner
from eqdv.tables.actions.compact.run import Compaction, CompactionStep
from eqdv.tables.table import TableRef
from eqdv.transforms.compact import CompactGroups

name, catalog, output = sys.argv[1:]
ref = TableRef(name, catalog, {})
table = ref.open()
step = CompactionStep(Compaction().plan(table, table.load()).groups, "main", None, verify=True, memory_limit=None)
options = PipelineOptions(["--direct_running_mode=multi_processing", "--direct_num_workers=2"])
with beam.Pipeline(FnApiRunner(), options) as pipeline:
    pipeline | CompactGroups(ref, step, local=False) | beam.Map(pathlib.Path(output).write_text)
print(pathlib.Path(output).read_text())
"""


def test_a_sorted_compaction_runs_on_two_worker_processes(warehouse, tmp_path):
    with private_network() as network:
        runner = Runner(tmp_path / "runner", network)
        runner.use(warehouse)
        arguments = warehouse.name, tmp_path / "report.json"
        check_sorted_compaction(
            warehouse, lambda name: runner.start(sys.executable, "-c", ON_TWO_PROCESSES, name, *arguments)
        )
