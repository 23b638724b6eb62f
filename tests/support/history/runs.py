"""Every way to run eqdv, with what each run must have done, and when it may stop."""

import re

from support.erasing import delete_old_metadata
from support.expiry import make_old
from support.history import hooks
from support.history.model import newest_to_skip
from support.history.world import MAIN, STAGING
from support.oracle import local_path
from support.product import eqdv
from support.publishing import TAG

_ON_STAGING = ["--staging-branch", STAGING]
_MOST_POLLS, _MOST_REMEDIES = 12, 12


def convert(world, random):
    options = [
        (0.3, ["--verify"]),
        (0.25, ["--max-delete-rows", random.randint(1, 3)]),
        (0.15 * world.setup.has_refs, ["--tag", TAG]),
        (0.1, ["--until-clean"]),
        (0.1, ["--dry-run"]),
        (0.4, ["--index-location", _index_location(world), "--shards", random.choice([2, 2, 2, 1])]),
        (0.2, random.choice([["--after-commits", 3], ["--after-delete-rows", 4], ["--after-age", "1h"]])),
    ]
    flags = [word for chance, words in options if random.random() < chance for word in words]
    branches = random.choices([_ON_STAGING, [], ["--target-branch", STAGING]], [16, 2, 1])[0]
    flags += branches if STAGING in world.heads else []
    report = _convert(
        world,
        random.choice([world.table.name, world.table.name, world.pattern]),
        *flags,
        with_beam=random.random() < 0.02,
    )
    if random.random() < 0.6:
        _follow_remedy(world, report)


def catch_up(world, _):
    """Converts until nothing waits, whatever remedies that takes."""
    for _ in range(_MOST_REMEDIES):
        report = _convert(world, world.table.name, *(_ON_STAGING if STAGING in world.heads else []))
        if report["outcome"] != "failed":
            return
        _follow_remedy(world, report)
    raise AssertionError("the remedies lead nowhere")


def stream(world, random):
    """Runs the scheduler until it has been idle for a day, or has stopped. It lives on to the next such step."""
    staging = STAGING if STAGING in world.heads else None
    if world.stream is None:
        settings = {"max_delete_rows": random.choice([None, None, 2]), "verify": random.random() < 0.2}
        settings["index_location"] = random.choice([None, str(_index_location(world))])
        settings["compact"], name = random.random() < 0.4, random.choice([world.table.name, world.pattern])
        world.tell(f"eqdv stream {name} starts, with {settings}")
        world.stream = hooks.start_stream(name, world.network, staging_branch=staging, **settings)
    for _ in range(_MOST_POLLS):
        run = _Run(world, "stream polls")
        with world.network.connected():
            reports = world.stream()
        for report in reports:
            run.check(report, may_be_overtaken=True)
        if not reports:
            run.check_caught_up(MAIN, promotes=bool(staging))
            return
        if any(_code(report).startswith(("staging-", "configuration")) for report in reports):
            return
    raise AssertionError("the stream never comes to rest")


def _index_location(world):
    """In the table's folder, where orphan removal looks."""
    return local_path(str(world.table.java.location())) / "index"


def damage_index(world, random):
    """Segments are lost, cut, or have a bit flipped."""
    segments = sorted(_index_location(world).glob("*/*/*"), key=lambda path: (path.name[:16], path.parent.name))
    world.tell("some segments are damaged")
    for share in (random.random(), random.random()):
        if segments and (path := segments.pop(int(share * len(segments)))):
            data = path.read_bytes()
            at, how = int(share * 1e6) % max(len(data), 1), int(share * 1e9) % 3
            path.unlink()
            if how and data:
                path.write_bytes(data[:at] if how == 1 else data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


def status(world, _):
    run = _Run(world, "status")
    report = run.command("status", world.table.name, *(_ON_STAGING if STAGING in world.heads else []))
    # `status` finds a changelog by itself, and fails exactly if that has lost its place, which a rival may bring about.
    says_log_is_lost = "cannot go on from" in report.get("error", {}).get("message", "")
    if run.is_undisturbed and world.is_log_lost is not None:
        assert says_log_is_lost == world.is_log_lost, "status is wrong about the changelog"
    run.check(report, also=["snapshot-not-found"] if says_log_is_lost else [])
    run.check_unchanged()
    if run.is_undisturbed and report["outcome"] != "failed":
        assert report["equality_delete_files"] == len(world.equality_deletes(world.head(MAIN).id))
        if _changing(world.unpromoted()):
            assert report["staging"]["snapshots"] or report["staging"]["obstacle"], "status misses staged changes"


def verify(world, _):
    run = _Run(world, "verify")
    report = run.command("verify", world.table.name)
    converted = any(_is_conversion(world, version) for version in world.head(MAIN).lineage())
    cannot = not converted or world.past or not world.setup.has_refs
    run.check(report, also={"snapshot-not-found"} if cannot else ())
    run.check_unchanged()


def _is_conversion(world, version):
    return world.kept.get(version.id, {}).get("summary", {}).get("eqdv.action") in ("convert", "promote")


def upgrade(world, _):
    run = _Run(world, "upgrade")
    run.check(run.command("upgrade", world.table.name, "--yes"))


def init(world, _):
    run = _Run(world, "staging init")
    run.check(run.command("staging", "init", world.table.name))


def trim(world, _):
    if STAGING in world.heads:
        run = _Run(world, "staging trim")
        run.check(run.command("staging", "trim", world.table.name), also={"usage"} if world.past else ())


def expire(world, random, *, orphans=False):
    """Unlike other tools' expiry, it leaves promotion no new cause to stop, even once old metadata files are gone."""
    is_staged = STAGING in world.heads
    if is_staged and random.random() < 0.7:
        world.table.java.manageSnapshots().setMaxSnapshotAgeMs(STAGING, 1).commit()
        world.accept()
    could_stop = excuses(world)
    flags = ["--retain-last", random.choice([1, 1, 2, 4]), *(_ON_STAGING if is_staged else [])]
    flags += ["--dry-run"] * (random.random() < 0.1)
    if orphans := random.random() < 0.3 or orphans:
        world.network.deliver_late_commits()  # No request is on its way for days.
        make_old(world.table.warehouse.files() - (world.slow_write[0] if world.slow_write else set()))
        flags += ["--orphans", "--yes"]
    run = _Run(world, " ".join(map(str, ["expire", *flags])))
    world.past |= {"expired", "expired by eqdv"}
    with hooks.expiring_as_of(world.query_started_ms):
        report = run.command("expire", world.table.name, "--older-than", "0s", *flags)
    refusals = {"unsupported"} if not world.setup.has_refs else set()
    if orphans and world.hindrances & {"twin", "twin committed"}:
        refusals.add("configuration")
    run.check(report, also=refusals)
    if "--dry-run" in flags:
        run.check_unchanged()
    elif is_staged and run.is_undisturbed and not could_stop and random.random() < 0.5:
        world.network.prepare()
        delete_old_metadata(world.table)
        world.readers.forget_broken()
        obstacle = _Run(world, "status").command("status", world.table.name, *_ON_STAGING)["staging"]["obstacle"]
        assert not obstacle, f"expiry left promotion without proof: {obstacle}"
        world.past.add("erased")


def _convert(world, *words, with_beam=False):
    run = _Run(world, " ".join(["convert", *(world.name(word) for word in words)]))
    with hooks.in_this_process(with_beam=with_beam):
        report = run.command("convert", *words)
    run.check(report)
    if _code(report) != "commit-unknown":
        run.check_count(report)
    if "--dry-run" in words:
        run.check_unchanged()
    elif not _code(report) and not any(str(word).startswith(("--after", "--through")) for word in words):
        run.check_caught_up(STAGING if "--target-branch" in words else MAIN, promotes="--staging-branch" in words)
    return report


def _follow_remedy(world, report):
    """Leaves out what cannot be promoted. A writer's replay of it would be one more staged change."""
    code = _code(report)
    if not code.startswith("staging-"):
        return
    world.network.prepare()
    world.network.deliver_late_commits()
    message = report["error"]["message"]
    if named := re.search(r"--through-snapshot (\d+).*--through (\d+)", message):
        before, through = map(int, named.groups())
        if through not in [version.id for version in world.waiting()]:  # A rival has moved a branch since.
            return
        if _code(earlier := _convert(world, world.table.name, *_ON_STAGING, "--through-snapshot", before)):
            _follow_remedy(world, earlier)
            return
    elif named := re.search(r"was replaced.*?--through (\d+)", message):
        through = int(named[1])
    else:
        through = newest_to_skip(world.head(MAIN), world.head(STAGING), world.forks, world.kept).id
    if not _skip(world, through):
        assert _skip(world, world.heads[STAGING]), "eqdv will not skip through the head of the branch"


def _skip(world, through):
    run = _Run(world, f"staging skip --through {world.name(through)}")
    world.skips.add(through)
    report = run.command("staging", "skip", world.table.name, "--through", through)
    run.check(report, also={"snapshot-not-found"})
    return not _code(report)


def _code(report):
    return (report.get("error") or {}).get("code", "")


def _changing(changes):
    return [change for change in changes if change.added or change.keys or change.rows]


def _is_start_in_doubt(world):
    """With no record of main's expired snapshots, a rollback or a fast-forward could hide among them."""
    has_hole = any(version.id not in world.kept for version in world.head(MAIN).lineage())
    return "erased" in world.past and (has_hole or "moved" in world.past)


def excuses(world):
    """The codes with which promotion may stop, as the table stands."""
    if STAGING not in world.heads:
        return set()
    found, waiting = set(), world.waiting()
    if any(version.id not in world.kept for version in waiting) or _is_start_in_doubt(world):
        found.add("staging-gap")
    if "moved" in world.past:
        found |= {"staging-rewound", "staging-duplicate"}
    if "replaced" in world.past:
        found.add("staging-gap")
    if "picked" in world.past:
        found.add("staging-duplicate")
    files = set(world.files(world.head(MAIN).id))
    for version in reversed(waiting):
        if version.is_promotion or any(change.files - files for change in version.parent.lacks(version)):
            found.add("staging-position")
        if version.parent.lacks(version):
            files |= world.files(version.id).keys() - world.files(version.parent.id).keys()
    return found


class _Run:
    def __init__(self, world, what):
        self._world = world
        world.tell(f"eqdv {what}")
        world.counts["runs"] += 1
        self._counts, self._location, self._commits = world.counts.copy(), world.location, len(world.commits)
        self._due, self._excuses = _changing(world.unpromoted()), excuses(world)

    def _since(self, what):
        return self._world.counts[what] - self._counts[what]

    @property
    def is_undisturbed(self):
        return not self._since("rivals")

    @property
    def commits(self):
        return len(self._world.commits) - self._commits

    def command(self, *words):
        network = self._world.network
        with network.connected():
            run = eqdv(network, *words, "--catalog", network.name, "--json")
        assert run.stdout, run.stderr
        assert bool(run.status) == bool(_code(run.json)), run
        return run.json

    def check(self, report, *, also=(), may_be_overtaken=False):
        world, code = self._world, _code(report)
        world.observe()
        message = re.sub(r"\d{12,}", lambda id_: world.name(int(id_[0])), report["error"]["message"]) if code else ""
        world.tell(f"    {code or report['outcome']} {message}")
        world.check_files()
        if not code:
            return
        world.counts["stops"] += 1
        world.counts[f"stop: {code}"] += 1
        allowed = {*also, *self._excuses, *excuses(world)}
        if world.hindrances & {"twin", "mirror renamed"} and "mirror" in message:
            allowed.add("configuration")
        if self._since("reply: refusal"):
            allowed.add("access-denied")
        if self._since("reply: bad request") and not self.commits:
            allowed.add("catalog-error")
        if self._since("wrong replies") and not self.is_undisturbed and (world.past or self._since("rewrites")):
            allowed.add("commit-unknown")
        if not self.is_undisturbed and "expired" in world.past:
            allowed.add("file-missing")
        if not self.is_undisturbed and may_be_overtaken and (world.past or self._since("rewrites")):
            allowed.add("conflict")
        if not self.is_undisturbed and world.past and "rows that a rollback or a replacement discarded" in message:
            allowed.add("conflict")  # A writer came between the poll and the publication, so the run must not succeed.
        if may_be_overtaken and self._since("late commits"):  # An earlier cycle's, which is a rival like any other.
            allowed.add("conflict")
        assert code in allowed, f"a needless stop: {code}"

    def check_count(self, report):
        """If the catalog denies a commit, and others erase every trace of it, nobody can know that it landed."""
        world = self._world
        is_denied = self._since("reply: conflict") or self._since("reply: refusal")
        erased = sum(not world.has_trace_of(id_) for id_ in world.commits[self._commits :]) if is_denied else 0
        world.counts["commits without trace"] += erased
        reported = report.get("commits", 0)
        assert self.commits - min(erased, 1) <= reported, "the report misses commits"
        # The model has only the snapshots that change a branch's files. These actions make other commits too, each of
        # which the catalog has seen, as a swap or as a new table.
        has_others = {"publish", "expire", "changelog"} & set(report.get("actions", ()))
        most = self._since("swaps") + self._since("mirrors created") if has_others else self.commits
        assert reported <= most, "the report invents commits"
        is_alone = self.is_undisturbed and not (self._since("wrong replies") or self._since("late commits"))
        if is_alone and report["outcome"] == "nothing-to-do":
            assert world.location == self._location, "the report hides a commit"

    def check_unchanged(self):
        assert not self.commits, "eqdv committed"
        assert self._world.location == self._location or not self.is_undisturbed, "eqdv changed the metadata"

    def check_caught_up(self, target, *, promotes):
        world = self._world
        if promotes and not self._since("moves"):
            left = [change.number for change in world.unpromoted() if change in self._due]
            assert not left, f"eqdv reports success, and the target lacks staged changes: {left}"
        if self.is_undisturbed:
            assert not world.equality_deletes(world.head(target).id), "eqdv reports success, and deletes are left"
