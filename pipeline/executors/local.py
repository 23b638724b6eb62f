"""The two ways in which a scheduler in this process runs cycles, both on stock Beam runners.

Beam takes seconds to import, and a run with nothing to do never needs it. So this module imports it only on use.
"""

import logging
import threading
from concurrent.futures import wait
from importlib import import_module

from eqdv.pipeline.compaction import run_compaction
from eqdv.pipeline.executors.fed_pipeline import FedGraph, FedPipeline
from eqdv.tables.actions.compact.report import CompactionReport
from eqdv.tables.actions.compact.run import Compaction
from eqdv.tables.common.errors import Code, EqdvError, cause
from eqdv.tables.common.memory import share_allocator_arenas
from eqdv.tables.settings import Settings
from eqdv.tables.table import Table, TableRef
from eqdv.transforms.report import Report
from eqdv.transforms.scheduler.events import Event, Listener
from eqdv.transforms.scheduler.options import RunOptions
from eqdv.transforms.scheduler.runner import CycleRunner
from eqdv.transforms.stage_events import CycleEnded, CyclePlanned, KeysRead, as_progress

_log = logging.getLogger(__name__)


class BatchPipelines(CycleRunner):
    """Runs cycles one at a time, as batch pipelines on the runner that the Beam options choose.

    Most runs have one cycle. Without Beam options, all further cycles share one pipeline, whatever their tables.
    The runner can be pickled until its first cycle.
    """

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._has_run = False
        self._shared: tuple[FedGraph, FedPipeline] | None = None

    def prepare(self) -> None:
        import_module("eqdv.pipeline.graph")

    def run_cycle(self, name: str, ref: TableRef, settings: Settings, emit: Listener) -> Report:
        is_first, self._has_run = not self._has_run, True
        if is_first or self._options.beam_options:
            return self._run_in_new_pipeline(ref, settings, emit)
        return self._run_in_shared_pipeline(ref, settings, emit)

    def _run_in_shared_pipeline(self, ref: TableRef, settings: Settings, emit: Listener) -> Report:
        from eqdv.pipeline.runners.options import new_pipeline
        from eqdv.transforms.metrics import publish_report

        if self._shared is None:
            graph = FedGraph(new_pipeline((), streaming=False), ref, self._options.shards, streaming=False)
            self._shared = graph, FedPipeline(graph)
        graph, pipeline = self._shared
        try:
            with graph.job.working_on(ref) as key:
                return publish_report(pipeline.run_cycle(key, settings, emit))
        except BaseException:
            self.close()
            raise

    def _run_in_new_pipeline(self, ref: TableRef, settings: Settings, emit: Listener) -> Report:
        from eqdv.pipeline.graph import one_cycle
        from eqdv.pipeline.runners.options import new_pipeline
        from eqdv.pipeline.runners.results import run_for_reports
        from eqdv.transforms.job import Job

        # Only stages in this process are heard. Their report is exact, and stands even if the runner fails afterwards.
        heard: list[Report] = []

        def hear(event: Event) -> None:
            if isinstance(event, CycleEnded):
                heard.append(event.report)
            elif isinstance(event, CyclePlanned | KeysRead):
                emit(as_progress(event))

        job, pipeline = Job(ref), new_pipeline(self._options.beam_options, streaming=False)
        reports = one_cycle(pipeline, job, job.key(ref), settings, self._options.shards)
        job.subscribe(hear)
        try:
            returned = run_for_reports(reports, ref, dry_run=settings.dry_run)
        except Exception:
            if not heard:
                raise
        finally:
            job.release(hear)
        return max(heard or map(Report.from_json, returned), key=lambda report: (report.commits, report.error is None))

    def compact(self, ref: TableRef, table: Table, compaction: Compaction, stop: threading.Event) -> CompactionReport:
        if self._options.beam_options:
            return run_compaction(ref, compaction, self._options.beam_options)
        return super().compact(ref, table, compaction, stop)

    def close(self) -> None:
        if self._shared:
            (graph, pipeline), self._shared = self._shared, None
            pipeline.end()
            graph.close()


class ResidentPipelines(CycleRunner):
    """Keeps a pipeline on Beam's in-process engine for each table that has had a cycle, and so keeps its index.

    The engine runs a pipeline on one thread. With a pipeline for each, a slow table holds up no other. All of them are
    copies of one graph, which is built once. The constructor raises EqdvError if the Beam options are wrong.
    """

    def __init__(self, options: RunOptions) -> None:
        from eqdv.pipeline.runners.options import new_pipeline

        share_allocator_arenas()
        self._shards = options.shards
        self._empty_pipeline = new_pipeline(options.beam_options, streaming=True)
        self._building = threading.Lock()
        self._graph: FedGraph | None = None
        self._pipelines: dict[str, FedPipeline] = {}

    def run_cycle(self, name: str, ref: TableRef, settings: Settings, emit: Listener) -> Report:
        with self._building:
            graph = self._graph = self._graph or FedGraph(self._empty_pipeline, ref, self._shards, streaming=True)
        if (key := graph.job.key(ref)) not in self._pipelines:
            self._pipelines[key] = FedPipeline(graph)
        try:
            return self._pipelines[key].run_cycle(key, settings, emit)
        except BaseException as error:
            # The pipeline's state is now in doubt, so the table's next cycle gets a new pipeline.
            self.forget(ref)
            _log.exception("A stage failed")
            message = f"A stage failed: {cause(error)}. Run with --verbose, and report it."
            raise EqdvError(Code.INTERNAL, message) from error

    def forget(self, ref: TableRef) -> None:
        if self._graph and (pipeline := self._pipelines.pop(key := self._graph.job.key(ref), None)):
            wait([pipeline.end()])
            self._graph.job.close(key)

    def close(self) -> None:
        pipelines, self._pipelines = self._pipelines, {}
        for pipeline in pipelines.values():
            pipeline.end()
        if self._graph:
            self._graph.close()
