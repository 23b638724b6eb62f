"""One run of compaction: plan once, then rewrite and commit a step at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache, partial
from threading import Event

from eqdv.tables.actions.compact.commit import commit_groups
from eqdv.tables.actions.compact.plan import Group, Plan, plan_compaction
from eqdv.tables.actions.compact.policy import CompactionPolicy
from eqdv.tables.actions.compact.report import CompactionReport
from eqdv.tables.actions.compact.rewrite import Abandoned, Destination, Rewritten, rewrite_group
from eqdv.tables.actions.compact.unsupported import describe_unsupported, remember_unsupported
from eqdv.tables.actions.publish.publisher import Destinations
from eqdv.tables.common import progress
from eqdv.tables.common.errors import Code, as_eqdv_error
from eqdv.tables.common.memory import working_memory
from eqdv.tables.common.threads import CORES, in_threads
from eqdv.tables.files.rewrite.writer import COPY_BYTES
from eqdv.tables.files.storage import threads_for
from eqdv.tables.pause import paused_until
from eqdv.tables.settings import Settings
from eqdv.tables.spec.metadata import Json, Metadata
from eqdv.tables.table import Table

# A rewrite keeps two threads busy.
_GROUPS_AT_ONCE = max(1, min(CORES // 2, 8))
# Smaller groups take little memory, and on an object store they wait more than they compute.
_SMALL_GROUP_BYTES, _SMALL_GROUPS_AT_ONCE = 4 << 20, 8


@dataclass(frozen=True, kw_only=True)
class Compaction:
    """A request to compact a table. The table's properties fill in what it leaves unset."""

    policy: CompactionPolicy = field(default_factory=CompactionPolicy)
    target_branch: str | None = None
    staging_branch: str | None = None
    dry_run: bool = False
    verify: bool = False
    # In bytes. By default, all that the machine or the container has.
    memory_limit: int | None = None
    # A job's tag and mirror, which each commit moves if it leaves no equality deletes.
    destinations: Destinations | None = None

    def branches(self, metadata: Metadata) -> tuple[str, str | None]:
        named = Settings(target_branch=self.target_branch, staging_branch=self.staging_branch).branches_for(metadata)
        return named.target, named.staging

    def plan(self, table: Table, metadata: Metadata, only: Set[str] | None = None) -> Plan:
        return plan_compaction(table, metadata, self.policy.for_table(metadata), *self.branches(metadata), only)


@dataclass(frozen=True)
class CompactionStep:
    """Groups that are committed together."""

    groups: Sequence[Group]
    branch: str
    staging: str | None
    verify: bool
    memory_limit: int | None
    destinations: Destinations | None = None


def rewrite_groups(
    table: Table,
    groups: Sequence[Group],
    verify: bool,
    memory_limit: int | None = None,
    stop: Event | None = None,
) -> Iterator[Rewritten | Abandoned]:
    """Rewrite groups in parallel, in half the memory, since a conversion may run too. None begins after `stop`."""
    memory = working_memory(memory_limit)
    if groups and all(group.live_bytes < _SMALL_GROUP_BYTES for group in groups):
        typical_bytes = sum(group.live_bytes for group in groups) // len(groups)
        threads = min(_SMALL_GROUPS_AT_ONCE, threads_for(groups[0].files[0].path, typical_bytes))
    else:
        threads = min(_GROUPS_AT_ONCE, memory // COPY_BYTES)
    threads = max(1, min(threads, len(groups)))
    destination_for = cache(partial(Destination.load, table))

    def rewrite(share: int, group: Group) -> Rewritten | Abandoned | None:
        if stop and stop.is_set():
            return None
        return rewrite_group(table, group, destination_for, memory=share, verify=verify)

    # A small file may decode to a lot. Such a group gets all the memory, once the others are done.
    too_large = []
    for result in filter(None, in_threads(partial(rewrite, memory // threads), groups, threads)):
        if threads > 1 and isinstance(result, Abandoned) and result.code == Code.MEMORY:
            too_large.append(result.group)
        else:
            yield result
    yield from filter(None, map(partial(rewrite, memory), too_large))


def run_step(table: Table, step: CompactionStep, stop: Event | None = None) -> CompactionReport:
    rewritten = rewrite_groups(table, step.groups, step.verify, step.memory_limit, stop)
    results = list(progress.tracked(rewritten, "Groups rewritten for the next commit", len(step.groups)))
    return commit_groups(
        table,
        results,
        step.branch,
        step.staging,
        verify=step.verify,
        destinations=step.destinations,
        memory_limit=step.memory_limit,
    )


def compact_table(
    table: Table, compaction: Compaction, run: Callable[[Table, CompactionStep], CompactionReport] = run_step
) -> CompactionReport:
    """Plan and run a compaction. An error is returned in the report. `run` may hand each step to a cluster."""
    started, report = table.clock.monotonic(), CompactionReport(table.name, compaction.dry_run)
    try:
        metadata = table.load()
        # A pause leaves room for another engine's rewrite, which ours would spoil.
        if not compaction.dry_run and (until := paused_until(metadata, table.clock.now())):
            return replace(report, paused_until=until)
        plan = compaction.plan(table, metadata)
        report = replace(report, groups_planned=len(plan.groups), notes=tuple(plan.notes))
        if compaction.dry_run:
            report = _estimate(report, plan)
        steps = deque(() if compaction.dry_run else plan.steps())
        while steps:
            groups = steps.popleft()
            step = run(
                table,
                CompactionStep(
                    groups,
                    *compaction.branches(metadata),
                    compaction.verify,
                    compaction.memory_limit,
                    compaction.destinations,
                ),
            )
            report = report.then(step)
            remember_unsupported(table, metadata, step.unsupported_files)
            # One damaged file does not keep the other groups from being compacted.
            if step.paused_until or (step.error and not step.commits):
                break
            if step.unsupported_files:
                metadata = table.load()
                rest = compaction.plan(table, metadata, _companions(groups, step.unsupported_files.keys()))
                report = replace(report, groups_planned=report.groups_planned + len(rest.groups))
                steps.extend(filter(None, rest.steps()))
    except Exception as error:
        report = replace(report, error=as_eqdv_error(error))
    notes = (*report.notes, *describe_unsupported(report.unsupported_files))
    return replace(report, notes=notes, seconds=table.clock.monotonic() - started)


def _companions(groups: Sequence[Group], unsupported: Set[str]) -> set[str]:
    """The other files of the groups that were abandoned for an unsupported one. They are planned again."""
    paths = ({file.path for file in group.files} for group in groups)
    return {path for members in paths if not members.isdisjoint(unsupported) for path in members - unsupported}


def _estimate(report: CompactionReport, plan: Plan) -> CompactionReport:
    groups = tuple(map(_describe, plan.groups))
    summed = ("data_files_compacted", "data_files_written", "bytes_compacted", "bytes_written", "rows_dropped")
    totals: Json = {name: sum(group[name] for group in groups) for name in summed}
    return replace(report, plan=groups, manifests_merged=plan.manifests_to_merge, **totals)


def _describe(group: Group) -> Json:
    return {
        "spec_id": group.scope[0],
        "partition": group.folder or ", ".join(map(str, group.scope[1])),
        "data_files_compacted": len(group.inputs),
        "data_files_written": group.expected_files,
        "bytes_compacted": sum(file.size for file in group.files),
        "bytes_written": group.live_bytes,
        "rows_dropped": group.dead_rows,
    }
