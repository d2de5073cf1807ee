"""A real hub on a fake clock, and nodes of two ranks that print its lines as an agent does."""

import asyncio
import dataclasses
from unittest import mock

from rankwatch.agent.requests import print_line
from rankwatch.agent.requests.dispatcher import Dispatcher
from rankwatch.base.node_folder import NodeFolder
from rankwatch.hub.hub import Hub
from rankwatch.runs import run_folder
from rankwatch.schema.rank import RankState
from rankwatch.schema.settings import Settings
from support.reports import node, rank, record


class Node:
    def __init__(self, cluster, name, ranks):
        self.cluster, self.name, self.printed = cluster, name, []
        self.folder = NodeFolder(cluster.folder / name)
        self.folder.path.mkdir()
        self.hears_replies, self.reply, self.first_pid = True, None, 0
        self.start(ranks, cluster.world_size)
        self.restart_agent()

    def start(self, ranks, world_size):
        """New processes take these ranks."""
        self.ranks, self.world_size, self.first_pid = ranks, world_size, self.first_pid + 100
        self.step, self.started_at, self.stepped_at = 0, self.cluster.now, self.cluster.now
        self.rank_fields, self.fields, self.ended_at = {number: {} for number in ranks}, {}, None

    def restart_agent(self):
        self.requests = Dispatcher(self.folder, self, lambda: None, [print_line.HANDLER])

    def write(self, text):
        self.printed.append(text)

    say = write

    def wait_until_written(self):
        pass

    def said(self, text):
        return [line for line in self.printed if text in line]

    def end(self, *endings, **fields):
        """Its ranks exit, and so does its launcher."""
        self.ended_at, self.fields = self.cluster.now, {"ended": True} | fields
        for number, ending in zip(self.ranks, endings, strict=True):
            state = RankState.FINISHED if ending.status == 0 else RankState.FAILED
            self.rank_fields[number] |= {"alive": False, "state": state, "ending": ending}

    def report(self, training):
        now, records = self.cluster.now, []
        if training and self.ended_at is None:
            self.step, self.stepped_at = self.step + 1, now
            records = [record(self.step, forward=0.5)]
        common = {"steps": self.step, "process_age_seconds": now - self.started_at}
        common |= dict.fromkeys(("step_age_seconds", "mark_age_seconds"), now - self.stepped_at)
        ranks = [
            rank(number, self.world_size, records, pid=self.first_pid + number, **common | self._aged(fields))
            for number, fields in self.rank_fields.items()
        ]
        answers = self.requests.answers()
        return node(*ranks, name=self.name, has_console=0 in self.ranks, answers=answers, **self._aged(self.fields))

    def take(self, reply):
        self.reply = reply
        if self.hears_replies:
            self.requests.serve(reply.requests, ())
            self.requests.wait(60)

    def _aged(self, fields):
        return {
            name: dataclasses.replace(value, age_seconds=value.age_seconds + self.cluster.now - self.ended_at)
            if hasattr(value, "age_seconds")
            else value
            for name, value in fields.items()
        }


class Cluster:
    """Twice a second the ranks make a step, the nodes report and the hub ticks."""

    def __init__(self, folder, nodes=1, **settings):
        self.folder, self.now, self.world_size, self.settings = folder, 1000.0, 2 * nodes, Settings(**settings)
        self.path = run_folder.create(
            folder, run_folder.Manifest(format=run_folder.FORMAT, run="run", started_at=self.now)
        )
        self.nodes = [Node(self, f"node-{number}", (2 * number, 2 * number + 1)) for number in range(nodes)]
        self.hub = None
        self.restart_hub()

    def restart_hub(self):
        if self.hub is not None:
            self.hub.recorder.flush(60)
        self.hub = Hub(self.settings, "run", lambda: self.now)
        self.hub.record_in(self.path)

    def run(self, seconds, training=True):
        async def run():
            for _ in range(int(2 * seconds)):
                self.now += 0.5
                for own in self.nodes:
                    own.take(await self.hub.receive(own.report(training)))
                self.hub.tick()

        with mock.patch("time.time", lambda: self.now):
            asyncio.run(run())
        return self

    def saved(self):
        self.hub.recorder.flush(60)
        return run_folder.open_run(self.path)

    def findings(self):
        return [(finding.kind.value, finding.ranks, finding.state.value) for finding in self.hub.findings.all]
