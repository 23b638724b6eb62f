"""A user's pipeline that reads the change feed of `db.t`, and the events that its workers have received."""

import json
from collections import Counter

from support.changes import open_feed

# Each worker process appends its events to a file of its own.
_PIPELINE = """
import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from eqdv.pipeline import ReadChanges

def record(event):
    import json, os
    with open(f"{folder}/{{os.getpid()}}.jsonl", "a") as file:
        file.write(json.dumps(event) + "\\n")

with beam.Pipeline(options=PipelineOptions()) as pipeline:
    pipeline | ReadChanges("db.t", **{arguments!r}) | beam.Map(record)
"""


class FeedReader:
    def __init__(self, folder, **arguments):
        self.folder = folder
        self.program = "import logging; logging.basicConfig(level=logging.INFO)\n"
        self.program += _PIPELINE.format(folder=folder, arguments=arguments)
        folder.mkdir()

    def workers(self):
        return len(list(self.folder.iterdir()))

    def events(self):
        """How often each event has arrived. A line that is still being written is left out."""
        lines = (line for path in self.folder.iterdir() for line in path.read_text().split("\n")[:-1])
        return _counted(map(json.loads, lines))


def expected_events(table, **options):
    return _counted(open_feed(table, **options).reader.read_all().to_pylist())


def _counted(events):
    """A stream counts `_change_ordinal` from each poll, so it is left out."""
    return Counter(tuple(value for name, value in event.items() if name != "_change_ordinal") for event in events)
