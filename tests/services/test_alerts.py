"""The example's alert rules, through promtool, on what eqdv really exports."""

import subprocess
from dataclasses import replace

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from eqdv.pipeline.metrics import PrometheusMetrics
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.transforms.report import Action, Outcome, Report
from support.jvm import CHECKOUT
from support.services.process import CACHE, NotInstalledError

RULES = CHECKOUT / "examples" / "alerts.yaml"
IDLE = Report(table="db.t", outcome=Outcome.NOTHING_TO_DO)
FAILED = replace(IDLE, outcome=Outcome.FAILED, error=EqdvError(Code.STORAGE, "No answer."))
# The only alert that is raised if the job gives this report once a minute, for half a day.
CASES = {
    None: replace(IDLE, outcome=Outcome.COMMITTED, lag_seconds=60, tag_lag_seconds=60),
    "EqdvDown": IDLE,
    "EqdvStuck": IDLE,
    "EqdvSilent": IDLE,
    "EqdvRestarting": IDLE,
    "EqdvTableLagging": replace(IDLE, lag_seconds=1000),
    "EqdvLosingEveryCommit": replace(IDLE, conflicts=20),
    "EqdvTableFailing": FAILED,
    "EqdvMaintenanceFailing": replace(FAILED, actions=(Action.COMPACT,)),
    "EqdvCompactionAbandoned": replace(IDLE, actions=(Action.COMPACT,), groups_abandoned=1),
    "EqdvFilesLeft": replace(IDLE, actions=(Action.EXPIRE,), outcome=Outcome.COMMITTED, commits=1, files_left=1),
    "EqdvHistoryHeld": replace(IDLE, metadata_bytes=2000, history_held={"the Flink job 1": 30}),
    "EqdvMetadataTooLarge": replace(IDLE, metadata_bytes=2000, metadata_limit_bytes=1000, history_held={}),
    "EqdvTableLeftPaused": replace(IDLE, outcome=Outcome.PAUSED, lag_seconds=9000, tag_lag_seconds=9000),
    "EqdvCleanReadsStale": replace(IDLE, mirror_lag_seconds=2000),
    "EqdvChangelogStale": replace(IDLE, changelog_lag_seconds=2000),
}
# States that differ from one of those in a way that matters, each with its alert.
FURTHER_CASES = [
    (None, replace(IDLE, outcome=Outcome.COMMITTED, commits=1, conflicts=20, lag_seconds=400)),
    (None, replace(IDLE, lag_seconds=1000, is_deferred=True)),
    (None, replace(IDLE, actions=(Action.COMPACT,), commits=1, groups_abandoned=1, groups_committed=1)),
    (
        "EqdvLosingEveryCommit",
        replace(IDLE, actions=(Action.CONVERT, Action.CHANGELOG), commits=1, conflicts=20, lag_seconds=400),
    ),
    ("EqdvMaintenanceFailing", replace(FAILED, actions=(Action.CHANGELOG,))),
]


def promtool(*words, stdin=None):
    program = CACHE / "promtool" / "promtool"
    if not program.exists():
        pytest.skip(str(NotInstalledError("promtool")))
    done = subprocess.run([program, *words], input=stdin, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def exported(report, path, problem=None):
    metrics = PrometheusMetrics(file=str(path), health=lambda: problem)
    metrics.record(report)
    metrics.write()
    return path.read_text()


def test_the_rules_and_the_metrics_are_well_formed_and_each_rule_has_a_case(tmp_path):
    promtool("check", "rules", RULES)
    promtool("check", "metrics", stdin=exported(CASES[None], tmp_path / "metrics"))
    assert {rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]} == set(CASES) - {None}


@pytest.mark.parametrize(("alert", "report"), [*CASES.items(), *FURTHER_CASES])
def test_each_state_raises_its_alert_and_no_other(alert, report, tmp_path):
    text = exported(report, tmp_path / "metrics", "It is stuck." if alert == "EqdvStuck" else None)
    series = {'up{job="eqdv"}': f"{int(alert != 'EqdvDown')}+0"}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
            step = 0 if family.type == "gauge" else sample.value
            series[f"{sample.name}{{{labels}}}"] = f"{sample.value}+{step}"
    if alert == "EqdvSilent":  # promtool's clock starts at zero.
        series["eqdv_heartbeat_timestamp_seconds{}"] = "0+0"
    if alert == "EqdvRestarting":
        series["eqdv_start_timestamp_seconds{}"] = series["eqdv_start_timestamp_seconds{}"].replace("+0", "+60")
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "13h",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    inputs = [{"series": name, "values": f"{values}x800"} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "test.yaml")
