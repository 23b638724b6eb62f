"""The examples' command lines go through the real parser. No scheduler or container engine runs here."""

import ast
import re
import shlex
import tomllib

import pytest
import yaml

from eqdv.pipeline.cli.main import build_parser
from eqdv.pipeline.metrics import HEALTH_PATH
from eqdv.tables.common.memory import MAINTENANCE_AT_ONCE, StreamMemory, working_memory
from eqdv.tables.common.text import parse_count, parse_size
from support.jvm import CHECKOUT

EXAMPLES = CHECKOUT / "examples"
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())


def after(program, line):
    words = shlex.split(line.partition(">>")[0])
    return words[words.index(program) + 1 :]


def from_crontab(text):
    (line,) = [line for line in text.splitlines() if line.startswith("*")]
    assert "%" not in line, "cron reads it as a newline"
    return after("/opt/eqdv/bin/eqdv", line)


def from_cronjob(text):
    (container,) = yaml.safe_load(text)["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    return container["args"]


def from_deployment(text):
    (container,) = yaml.safe_load(text)["spec"]["template"]["spec"]["containers"]
    return container["args"]


def from_dag(text):
    keywords = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.keyword))
    (command,) = [keyword.value.value for keyword in keywords if keyword.arg == "bash_command"]
    return after("/opt/eqdv/bin/eqdv", command)


def from_dockerfile(text):
    return after(f"eqdv:{PROJECT['project']['version']}", re.search("docker run .*", text)[0])


@pytest.mark.parametrize(
    ("name", "words_of"),
    [
        ("crontab", from_crontab),
        ("cronjob.yaml", from_cronjob),
        ("deployment.yaml", from_deployment),
        ("airflow_dag.py", from_dag),
        ("Dockerfile", from_dockerfile),
    ],
)
def test_the_command_line_parses(name, words_of):
    assert build_parser().parse_args(words_of((EXAMPLES / name).read_text())).tables == ["cdc.*"]


def test_every_image_has_the_packages_version():
    tags = {
        tag for path in EXAMPLES.glob("*") if path.is_file() for tag in re.findall(r"eqdv:(\d\S*)", path.read_text())
    }
    assert tags == {PROJECT["project"]["version"]}


def test_the_deployments_probes_reach_the_port_that_the_stream_serves():
    text = (EXAMPLES / "deployment.yaml").read_text()
    (container,) = yaml.safe_load(text)["spec"]["template"]["spec"]["containers"]
    args, ports = build_parser().parse_args(container["args"]), {p["name"]: p for p in container["ports"]}
    for probe in (container["startupProbe"]["httpGet"], container["livenessProbe"]["httpGet"]):
        assert (probe["path"], ports[probe["port"]]["containerPort"]) == (HEALTH_PATH, args.metrics_port)
    assert args.metrics_host == "0.0.0.0"


def test_the_deployments_limits_have_room_for_the_fleet_that_it_names():
    """The costs of a snapshot and of a row are those that the manual gives."""
    text = (EXAMPLES / "deployment.yaml").read_text()
    named = re.search(r"(\S+) tables, with (\S+) snapshots each and (\S+) rows", text)
    tables, snapshots, rows = map(parse_count, named.groups())
    pod = yaml.safe_load(text)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    limits = {name: parse_size(f"{size}B") for name, size in container["resources"]["limits"].items()}
    folders = {volume["name"]: volume["emptyDir"] for volume in pod["volumes"] if "emptyDir" in volume}
    disks = {name: parse_size(f"{folder['sizeLimit']}B") for name, folder in folders.items()}

    large_tasks = working_memory(limits["memory"])
    assert tables * snapshots * 250 + large_tasks + sum(StreamMemory.within(limits["memory"])) < limits["memory"]
    assert disks["index"] >= 2 * 32 * rows
    assert disks["temporary"] >= MAINTENANCE_AT_ONCE * 3 * parse_size("4GiB")
    assert sum(disks.values()) < limits["ephemeral-storage"]
    assert container["resources"]["limits"].items() <= container["resources"]["requests"].items()
    assert not any("medium" in folder for folder in folders.values())
    assert not any("subPath" in mount for mount in container["volumeMounts"])


def test_the_dockerfile_copies_all_that_the_package_needs():
    text = (EXAMPLES / "Dockerfile").read_text()
    copied = {
        source for line in re.findall(r"^COPY (?!--from)(.*)", text, re.MULTILINE) for source in line.split()[:-1]
    }
    project = PROJECT["project"]
    folders = PROJECT["tool"]["setuptools"]["package-dir"].values()
    assert copied >= {"pyproject.toml", project["readme"], *project["license-files"], *folders}
    assert [source for source in copied if not (CHECKOUT / source).exists()] == []
    assert set(re.search("EXTRAS=(.*)", text)[1].split(",")) <= set(project["optional-dependencies"])
