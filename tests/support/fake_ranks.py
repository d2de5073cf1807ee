"""Runs a script as each rank in turn, in this process, with the real hooks, slot, reader and detectors.

Torch's fake process group moves no data, so a communication hook gives every rank the same gradients.
"""

import gc
from itertools import count, zip_longest
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader

import rankwatch
from rankwatch.agent.ranks.checks import CheckReader
from rankwatch.agent.ranks.slot import SlotReader
from rankwatch.detectors.consistency import weight_divergence
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.report import RankReport
from rankwatch.schema.settings import read_settings
from rankwatch.state.job import Job
from support.reports import node

STEP_SECONDS = 40.0  # So long that every step has a round.
WIDTH = 4
HANG_TIMEOUT, LONG = 12, 24  # Steps. Weights are judged sooner than in a real job, to keep these tests short.
SPEED_KINDS = "hang,stall,straggler,slowdown,imbalance,input_bound"


class Rank:
    def __init__(self, number, watched, reader):
        self.number, self.watched, self.reports = number, watched, []
        self._reader, self._checks = reader, CheckReader(reader.live)

    def tick(self, seconds=STEP_SECONDS):
        """Let time pass, and report as the agent does."""
        with rankwatch.section("idle"):  # Unnamed, so much time between steps would be a finding.
            self.watched.time.sleep(seconds)
        self._reader.collect()
        self.reports.append(
            RankReport(
                rank=self.number,
                pid=self.number,
                info=self.watched.context.info,
                steps=self.watched.steps,
                records=tuple(self._reader.backlog),
                newest=self._reader.newest(),
                checks=self._checks.undelivered(),
                nonfinite=self._checks.nonfinite(),
            )
        )
        self._reader.backlog.clear()
        self._checks.delivered()

    def batches(self, steps=LONG, seed=None, size=8):
        generator = torch.Generator().manual_seed(self.number if seed is None else seed)
        return DataLoader(torch.randn(size * steps, WIDTH, generator=generator), size)

    def train(self, model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        self.tick()


def runner(watch, tmp_path, monkeypatch):
    """Runs a script as each rank, and returns every finding that was ever opened."""
    slots, threads = count(), torch.get_num_threads()
    monkeypatch.setattr(weight_divergence, "MIN_STEPS", HANG_TIMEOUT)
    torch.set_num_threads(1)
    gc.freeze()  # The parameter index then has only the test's own objects to look through.

    def run(script, ranks=2, gpu=False, **keywords):
        settings = read_settings({"ignore": SPEED_KINDS} | keywords, {})
        run.ranks = []
        for number in range(ranks):
            watched = watch(world_size=ranks, gpu=gpu)
            dist.init_process_group("fake", store=FakeStore(), rank=number, world_size=ranks)
            watched.context.update_info(rank=number)
            watched.context.checks.configure(settings)
            watched.context.slot.share(path := tmp_path / f"{next(slots)}.slot")
            run.ranks.append(rank := Rank(number, watched, SlotReader(path)))
            torch.manual_seed(0)
            try:
                script(rank)
                rank.tick()
            finally:
                watched.probe._turn_off()
                dist.destroy_process_group()
        run.job, detectors = Job(settings), DetectorRunner()
        for now, reports in enumerate(zip_longest(*(rank.reports for rank in run.ranks))):
            run.job.apply(node(*filter(None, reports)), now)
            run.job.advance(now)
            detectors.judge(run.job, now)
        return detectors.findings.all

    yield run
    gc.unfreeze()
    torch.set_num_threads(threads)


def gist(findings):
    return [(finding.kind.value, finding.severity.value, finding.ranks) for finding in findings]


def same_gradients(_state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer().fill_(0.01))
    return future


def net(layers=2):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))


def ddp(module=None, **options):
    alone = dict.fromkeys(("_verify_param_shape_across_processes", "_sync_module_states"), mock.DEFAULT)
    with mock.patch.multiple("torch.nn.parallel.distributed", **alone):  # Torch 2.6 has no `init_sync=False`.
        model = DistributedDataParallel(module or net(), **options)
    model.register_comm_hook(None, same_gradients)
    return model


def sgd(*modules):
    return torch.optim.SGD([parameter for module in modules for parameter in module.parameters()], lr=0.01)
