"""One step of a compaction: rewrite its groups side by side, and commit them together.

    groups -> rewrite (any worker) -> commit (one key)

A runner may rewrite a group twice, and commit twice. Neither changes a row, since the second commit finds its inputs
gone. A second commit may also succeed where the first did not, so an abandoned group's files are left as orphans.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from eqdv.tables.actions.compact.commit import commit_groups
from eqdv.tables.actions.compact.plan import Group
from eqdv.tables.actions.compact.rewrite import Abandoned, Rewritten
from eqdv.tables.actions.compact.run import CompactionStep, rewrite_groups
from eqdv.tables.common.records import counters
from eqdv.tables.table import TableRef
from eqdv.transforms.metrics import NAMESPACE
from eqdv.transforms.protocol.coders import EnvelopeCoder


@dataclass(frozen=True)
class ToRewriter:
    content: tuple[Group, ...] | None


@dataclass(frozen=True)
class FromRewriter:
    content: list[Rewritten | Abandoned] | None


for _envelope in (ToRewriter, FromRewriter):
    beam.coders.registry.register_coder(_envelope, EnvelopeCoder)


class CompactGroups(beam.PTransform):
    """Emits the report's JSON. Locally, one task rewrites all groups on threads. On a cluster, each group is a task."""

    def __init__(self, ref: TableRef, step: CompactionStep, *, local: bool) -> None:
        super().__init__()
        self._ref, self._step, self._local = ref, step, local

    def expand(self, begin: Any) -> Any:
        ref, step = self._ref, self._step
        shares = [tuple(step.groups)] if self._local or not step.groups else [(group,) for group in step.groups]
        # The groups travel as elements, so the stages' pickles need not hold them.
        step = replace(step, groups=())
        return (
            begin.pipeline
            | "Groups" >> beam.Create([ToRewriter(share) for share in shares]).with_output_types(ToRewriter)
            | "Rewrite" >> beam.ParDo(RewriteFiles(ref, step))
            | "Gather" >> beam.GroupByKey()
            | "Commit" >> beam.ParDo(CommitRewrites(ref, step))
        )


class RewriteFiles(beam.DoFn):
    def __init__(self, ref: TableRef, step: CompactionStep) -> None:
        self._ref, self._step = ref, step

    def setup(self) -> None:
        self._table = self._ref.open()

    def process(self, task: ToRewriter) -> Iterator[tuple[int, FromRewriter]]:
        results = rewrite_groups(self._table, task.content or (), self._step.verify, self._step.memory_limit)
        yield 0, FromRewriter(list(results))


class CommitRewrites(beam.DoFn):
    def __init__(self, ref: TableRef, step: CompactionStep) -> None:
        self._ref, self._step = ref, step

    def process(self, gathered: tuple[int, Iterable[FromRewriter]]) -> Iterator[str]:
        step, results = self._step, [result for share in gathered[1] for result in share.content or ()]
        table = self._ref.open()
        report = commit_groups(
            table,
            results,
            step.branch,
            step.staging,
            verify=step.verify,
            may_repeat=True,
            destinations=step.destinations,
            memory_limit=step.memory_limit,
        )
        for name, description in counters(report).items():
            if description:
                Metrics.counter(NAMESPACE, name).inc(getattr(report, name))
        yield json.dumps(report.to_json())
