"""A scripted job with a run folder, that can hang, be killed and answer a request for a profile."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import msgspec

from rankwatch.hub.http.routes import public_app
from rankwatch.runs import run_folder
from rankwatch.schema.ending import Ending
from rankwatch.schema.slot import Column
from support.agents import GPUS
from support.captures import capture, layer
from support.scenarios import CULPRIT, TOKEN, ScriptedJob
from support.serving import serving

BLOCKS = 30  # With both passes, more rows than the page shows at once.
LONG_NAME = "model.decoder." + "a_very_long_attribute_name." * 4 + "projection"


def model(slow=False):
    """A first layer that is tiny, a long name, and blocks that take longer and longer."""
    names = [f"model.block_{index}" for index in range(BLOCKS)]
    inner = [layer("model.norm", 0.0001), layer(LONG_NAME, 0.5 if slow else 0.1)]
    inner += [layer(name, 0.001 * (i + 1), backward=way) for i, name in enumerate(names) for way in (False, True)]
    return [layer("model", 0.01), *(replace(row, depth=1) for row in inner)]


class WatchedJob(ScriptedJob):
    def __init__(self, folder, **settings):
        super().__init__(**settings)
        manifest = run_folder.Manifest(format=run_folder.FORMAT, run=self.hub.run, started_at=self.hub.started_at)
        self.path = run_folder.create(folder, manifest)
        self.hub.record_in(self.path)
        self._between_requests = lambda function: function()

    def run(self, seconds, training=True):
        with ThreadPoolExecutor() as aside:  # Both the server's thread and Playwright's have a loop running.
            self._between_requests(lambda: aside.submit(ScriptedJob.run, self, seconds, training).result())
        self.hub.recorder.flush(60)
        return self

    def status(self, **options):
        with self._wall_clock():
            return self.hub.status(**options)

    def hang(self, seconds):
        self.training.stuck = CULPRIT
        return self.run(seconds, training=False)

    def recover(self):
        """The step under way ends, with the whole hang in its time."""
        extra = self.now - self.training.step_at - self._next_step[0, Column.SECONDS]
        self._next_step[:, [Column.SECONDS, Column.PHASES]] += extra
        self.training.stuck = None
        return self.run(1)

    def kill(self):
        self.end(lambda _rank: Ending(signal=signal.SIGKILL.value))
        return self

    def ask(self):
        return self._between_requests(lambda: self.hub.profiles.ask(5, None, []))

    def answer(self, order=None, training=True, **fields):
        """Every rank hands in its capture."""
        order = order or self.hub.profiles.order
        own = [replace(capture(rank, *model(rank == CULPRIT), order=order), **fields) for rank in range(GPUS)]
        waiting, before = [tuple(own)], self.edit_node
        self.edit_node = lambda node: msgspec.structs.replace(node, captures=waiting.pop()) if waiting else node
        self.run(1, training)
        self.edit_node = before
        return order

    @contextmanager
    def served(self):
        with self._wall_clock(), serving(public_app(self.hub, TOKEN)) as (url, between_requests):
            direct, self._between_requests = self._between_requests, between_requests
            yield url
            self._between_requests = direct
