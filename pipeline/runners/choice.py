"""Which runner a pipeline has, what that runner can do, and whether eqdv can work on it.

These functions only read a pipeline, so they are safe to call on a user's own.
"""

from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DebugOptions,
    DirectOptions,
    FlinkRunnerOptions,
    PipelineOptions,
    PortableOptions,
    StandardOptions,
)
from apache_beam.portability.api import beam_job_api_pb2
from apache_beam.runners.portability.job_server import ExternalJobServer

from eqdv.tables.common.errors import Code, EqdvError

_NO_SPARK_STREAM = "eqdv cannot stream on SparkRunner. Run `convert` there, or stream on Flink."
_UNSUPPORTED_RUNNERS = {
    "BundleBasedDirectRunner": "it runs neither a stateful stage with a side input, nor an endless poll",
    "DaskRunner": "it has no state",
}
# Any of these options may be what installs eqdv on the workers.
_WAYS_TO_INSTALL = (
    "environment_config",
    "environment_options",
    "sdk_container_image",
    "sdk_harness_container_image_overrides",
    "setup_file",
    "requirements_file",
    "extra_packages",
)


def is_a(runner: object, *names: str) -> bool:
    """Like `isinstance`, but by the classes' names, since some runners cannot be imported without their extras."""
    return any(cls.__name__ in names for cls in type(runner).__mro__)


def is_local(runner: object) -> bool:
    """Whether the stages run in this process. A user's DirectRunner picks Prism or the in-process engine later."""
    return is_a(runner, "FnApiRunner", "SwitchingDirectRunner")


def keeps_order(runner: object) -> bool:
    """Whether elements arrive in the order of sending. Prism splits a slow bundle, and its rest may overtake it."""
    return is_a(runner, "FnApiRunner")


def may_be_flink(runner: object) -> bool:
    """A PortableRunner does not say which job server is behind it. Any other than Flink's ignores Flink's options."""
    return type(runner).__name__ == "PortableRunner" or is_a(runner, "FlinkRunner")


def can_update_side_inputs(pipeline: beam.Pipeline) -> bool:
    """Whether a stream may have a side input that changes.

    Flink fails a checkpoint that holds one. Prism waits for the end of its window, and so does the in-process engine.
    """
    if may_be_flink(pipeline.runner):
        return str(given_options(pipeline.options).get("checkpointing_interval")) == "-1"
    return not is_local(pipeline.runner) and not is_a(pipeline.runner, "PrismRunner")


def has_worker_processes(pipeline: beam.Pipeline) -> bool:
    """Whether the stages run in other processes than this one."""
    if is_local(pipeline.runner):
        return False
    has_subprocesses = pipeline.options.view_as(DebugOptions).lookup_experiment("use_loopback_process_worker")
    return _environment_type(pipeline) != "LOOPBACK" or bool(has_subprocesses)


def flink_master(options: PipelineOptions) -> str | None:
    """The address of Flink's REST API, if the options name one."""
    address: str = options.view_as(FlinkRunnerOptions).flink_master.strip()
    if address in ("[auto]", "[local]"):
        return None
    return address if "://" in address else f"http://{address}"


def given_options(options: PipelineOptions) -> dict[str, Any]:
    """All options by name, with those that only the job server knows."""
    return dict(options.get_all_options(retain_unknown_options=True))


def check_runner(pipeline: beam.Pipeline, *, streaming: bool, may_give_up: bool = False) -> None:
    """Raise EqdvError if eqdv's stages could not work in this pipeline.

    `may_give_up` says that a stage is meant to end the pipeline by raising an error.
    """
    runner, options = pipeline.runner, pipeline.options
    for name, reason in _UNSUPPORTED_RUNNERS.items():
        if is_a(runner, name):
            raise EqdvError(Code.USAGE, f"eqdv cannot run on {name}: {reason}. Use DirectRunner.")
    if streaming and is_a(runner, "SparkRunner"):
        raise EqdvError(Code.USAGE, _NO_SPARK_STREAM)
    if streaming and options.view_as(PortableOptions).job_endpoint == "embed":
        raise EqdvError(Code.USAGE, "eqdv cannot stream on --job_endpoint=embed. Use DirectRunner.")
    if streaming and may_give_up and is_a(runner, "DataflowRunner"):
        reason = "Dataflow retries a failing stage for ever, so max_failures cannot end your own pipeline."
        raise EqdvError(Code.USAGE, f"{reason} Drop it, or use `eqdv.pipeline.stream`, which cancels the job.")
    if is_local(runner):
        if options.view_as(DirectOptions).direct_num_workers != 1:
            message = "The local runner must have one worker, and uses threads by itself. Drop --direct_num_workers."
            raise EqdvError(Code.USAGE, message)
        return
    if type(runner).__name__ == "PortableRunner" and not options.view_as(PortableOptions).job_endpoint:
        raise EqdvError(Code.USAGE, "PortableRunner needs --job_endpoint, the address of Beam's job server.")
    _require_eqdv_on_workers(pipeline)
    if streaming:
        _require_streaming_options(pipeline)


def _require_eqdv_on_workers(pipeline: beam.Pipeline) -> None:
    """Beam's own image lacks eqdv, and a stream would restart for ever on the failed import."""
    given = given_options(pipeline.options)
    if any(given.get(name) for name in _WAYS_TO_INSTALL):
        return
    if is_a(pipeline.runner, "DataflowRunner"):
        missing = "--sdk_container_image, with an image that has it"
    elif _environment_type(pipeline) == "DOCKER":
        missing = "--environment_type and --environment_config, with an image or a program that has it"
    else:
        return
    raise EqdvError(Code.USAGE, f"eqdv is not installed in Beam's default worker image. Give {missing}.")


def _require_streaming_options(pipeline: beam.Pipeline) -> None:
    """eqdv sets these in its own pipelines. In a user's pipeline, it asks for those without which a stream stalls."""
    given = given_options(pipeline.options)
    if is_a(pipeline.runner, "DataflowRunner") and not pipeline.options.view_as(StandardOptions).streaming:
        raise EqdvError(Code.USAGE, "A stream on Dataflow needs the pipeline option --streaming.")
    has_checkpoints = may_be_flink(pipeline.runner) and str(given.get("checkpointing_interval", -1)) != "-1"
    if has_checkpoints and not given.get("finish_bundle_before_checkpointing"):
        reason = "At a checkpoint, Flink would hold a stage's output back until its next input, which may never come."
        raise EqdvError(Code.USAGE, f"{reason} Add the pipeline option --finish_bundle_before_checkpointing.")


def _environment_type(pipeline: beam.Pipeline) -> str | None:
    """How a portable runner starts its workers. Beam's default is Docker, unless it starts the runner here itself."""
    runner, options = pipeline.runner, pipeline.options
    if not is_a(runner, "PortableRunner"):
        return None
    is_here = (
        is_a(runner, "PrismRunner")
        or (is_a(runner, "FlinkRunner") and flink_master(options) is None)
        or (is_a(runner, "SparkRunner") and str(given_options(options)["spark_master_url"]).startswith("local"))
    )
    chosen: str | None = options.view_as(PortableOptions).environment_type
    return chosen or ("LOOPBACK" if is_here else "DOCKER")


def check_job_server(options: PipelineOptions, *, streaming: bool) -> None:
    """Contact the job server before a job is submitted, so that a failure leaves no doubt about what was committed."""
    portable = options.view_as(PortableOptions)
    endpoint, timeout = portable.job_endpoint, portable.job_server_timeout
    if endpoint in (None, "embed"):
        return
    try:
        server = ExternalJobServer(endpoint, timeout).start()
        request = beam_job_api_pb2.DescribePipelineOptionsRequest()
        known = server.DescribePipelineOptions(request, timeout=timeout).options
    except Exception as error:
        message = f"No job server of Beam's answers at {endpoint}. Start one, or correct --job_endpoint."
        raise EqdvError(Code.RUNNER, message) from error
    # The options that a job server knows show which runner it belongs to.
    if streaming and any(option.name == "spark_master" for option in known):
        raise EqdvError(Code.USAGE, _NO_SPARK_STREAM)
