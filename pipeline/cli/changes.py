"""`eqdv changes`."""

import argparse
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, BinaryIO, TextIO, cast

from eqdv.pipeline.cli import arguments, output
from eqdv.tables.common import progress
from eqdv.tables.common.errors import Code, EqdvError, cause
from eqdv.tables.common.text import plural

if TYPE_CHECKING:
    import pyarrow as pa

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# A file with such a name would pass for a format that it does not have.
_OTHER_SUFFIXES = (".csv", ".tsv", ".txt", ".avro", ".orc", ".arrow", ".xlsx", ".gz", ".zst", ".zip")
_ROW_GROUP_BYTES = 32 << 20


def register(commands: Any) -> None:
    parser = arguments.add_command(commands, "changes", "show what each commit inserted, updated and deleted", run)
    parser.epilog = "The summary names the snapshot to resume from. It goes to stderr while the events go to stdout."


def run(args: argparse.Namespace) -> int:
    from eqdv.pipeline import changes

    counts, to_stdout = Counter[str](), args.output in (None, "-")
    # A bar would mingle with the events on a terminal, or with the output of the program that reads a pipe.
    has_bar = not to_stdout or output.is_redirected_to_file()
    with output.progress_bar(f"Reading the changes of {args.table}") if has_bar else nullcontext():
        reader, snapshot_id = changes(args.table, **arguments.keywords(args, without=["output"]))
        if to_stdout:
            _write_to_stdout(_counted(reader, counts))
        else:
            _write_file(os.path.expanduser(args.output), _counted(reader, counts), reader.schema)
    figures = {"inserts": counts["INSERT"], "updates": counts["UPDATE_AFTER"], "deletes": counts["DELETE"]}
    if args.json:
        summary = {"table": args.table, "outcome": "shown", "snapshot_id": snapshot_id, **figures}
        output.say_json(summary, sys.stderr if to_stdout else sys.stdout)
    else:
        amounts = ", ".join(plural(count, name.removesuffix("s")) for name, count in figures.items())
        resume = f"Resume with --from {snapshot_id}" if snapshot_id else "There is no snapshot to resume from"
        tell = output.warn if to_stdout else output.say
        tell(f"{output.printable(args.table)}: {amounts}. {resume}.")
    return output.DONE


def _counted(batches: Iterable["pa.RecordBatch"], counts: Counter[str]) -> Iterator["pa.RecordBatch"]:
    with progress.phase("Events written") as advance:
        for batch in batches:
            counts.update({row["values"]: row["counts"] for row in batch["_change_type"].value_counts().to_pylist()})
            yield batch
            advance(len(batch))


def _write_to_stdout(batches: Iterable["pa.RecordBatch"]) -> None:
    try:
        _write_json_lines(batches, sys.stdout)
    except BrokenPipeError:
        raise
    except OSError as error:
        # Python would try to write the stream's buffer once more as it exits, and replace the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        message = f"The events cannot be written to standard output: {error.strerror or cause(error)}."
        raise EqdvError(Code.STORAGE, message) from error


def _write_file(path: str, batches: Iterable["pa.RecordBatch"], schema: "pa.Schema") -> None:
    """The file gets its name only when it is complete, so that a failure never looks like a short feed."""
    if not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise EqdvError(Code.USAGE, f"{path!r} is not a file. Give --output the name of a file to write.")
    if path.lower().endswith(_OTHER_SUFFIXES):
        raise EqdvError(Code.USAGE, f"--output writes Parquet or JSON Lines. End {path} in .parquet or .jsonl.")
    # A link stays a link, and the file that it leads to is replaced.
    target = os.path.realpath(path)
    unfinished = f"{target}.{os.getpid()}.part"
    try:
        with open(unfinished, "w", encoding="ascii") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, unfinished)
            if path.lower().endswith(_JSON_SUFFIXES):
                _write_json_lines(batches, file)
            else:
                _write_parquet(batches, schema, cast(BinaryIO, file.buffer))
            # The caller will not ask for these events again, so they must outlast a crash.
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, target)
    except OSError as error:
        message = f"The file {path} cannot be written: {error.strerror or cause(error)}. --output takes a local path."
        raise EqdvError(Code.STORAGE, message) from error
    finally:
        with suppress(OSError):
            os.remove(unfinished)


def _write_json_lines(batches: Iterable["pa.RecordBatch"], file: TextIO) -> None:
    from eqdv.pipeline.inspection.json_lines import json_lines

    for batch in batches:
        for start in range(0, len(batch), 10_000):
            file.writelines(line + "\n" for line in json_lines(batch.slice(start, 10_000)))
    file.flush()


def _write_parquet(batches: Iterable["pa.RecordBatch"], schema: "pa.Schema", file: BinaryIO) -> None:
    """Gathers small batches, since each write starts a row group."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        gathered, size = [], 0
        for batch in batches:
            gathered.append(batch)
            if (size := size + batch.nbytes) > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(gathered))
                gathered, size = [], 0
        if gathered:
            writer.write_table(pa.Table.from_batches(gathered))
