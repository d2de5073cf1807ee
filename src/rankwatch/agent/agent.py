"""The agent's main loop: read the node's ranks and hardware, and report to the hub until the job is over."""

import math
import os
import secrets
import signal
import socket
import time

from msgspec.structs import replace

from rankwatch.agent.collectors import gpus
from rankwatch.agent.collectors.flows import FlowWatch
from rankwatch.agent.collectors.links import LinkWatch
from rankwatch.agent.collectors.node_memory import read_node_memory
from rankwatch.agent.console import Console
from rankwatch.agent.leftovers import sweep
from rankwatch.agent.log import AgentLog
from rankwatch.agent.loop_sampler import LoopSampler
from rankwatch.agent.ranks.figures import is_tracked, leave_tracker_update, node_points
from rankwatch.agent.ranks.ranks import POLL_SECONDS, Ranks
from rankwatch.agent.ranks.script_metrics import ScriptMetricsReader
from rankwatch.agent.requests.captures import Captures
from rankwatch.agent.requests.dispatcher import Dispatcher
from rankwatch.agent.steady.watch import LOOK_SECONDS, SteadyWatch
from rankwatch.agent.uplink.hub_link import HubLink, choose_hub
from rankwatch.agent.uplink.hub_outage import HubOutageReporter
from rankwatch.agent.uplink.local_hub import LocalHub
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.wake_pipe import WakeListener
from rankwatch.schema.profile import CAPTURE_SUFFIX
from rankwatch.schema.report import LAST_REPORT_SECONDS, REPORT_SECONDS, NodeReport, Reply
from rankwatch.schema.requests import PrintLine
from rankwatch.schema.signals import SignalWatch

LAUNCHER_SECONDS = 5.0  # After SIGTERM has ended every rank, how long the summary waits for their launcher to exit.
TERMINATING_SECONDS = 60.0  # A SIGTERM that is older than this is one that the job has handled.
CLOSE_SECONDS = 1.0  # At the end, how long request handlers get to stop py-spy.
GATHER_SECONDS = 3.0  # Without torchrun, how long ranks get to appear before the rest are taken to be elsewhere.


class Agent:
    def __init__(self, folder: NodeFolder, signals: SignalWatch, log: AgentLog) -> None:
        self._folder, self._signals, self._log = folder, signals, log
        self._console = Console()
        self._ranks = Ranks(folder)
        self._gpus = gpus.GpuWatch()
        self._links, self._flows = LinkWatch(), FlowWatch()
        self._hardware_at = 0.0
        self._outage_reporter = HubOutageReporter(self._console)
        self._captures = Captures(folder)
        self._script_metrics = ScriptMetricsReader(folder)
        self._sampler = LoopSampler(self._console.say)
        self._requests = Dispatcher(folder, self._console, self._ranks.wake)
        self._steady, self._listener = SteadyWatch(), WakeListener(folder, self._ranks.wake)
        if (name := folder.read("agent-name")) is not None:
            self._console.say("the agent had died, and was restarted.")
        else:
            folder.write("agent-name", name := secrets.token_hex(8).encode())
        self._name = name.decode()

    def run(self) -> None:
        self._folder.write("agent-pid", b"%d" % os.getpid())
        sweep(self._folder)
        self._ranks.poll()
        link: HubLink | None = None
        started_at = time.monotonic()
        report_at, ended_at = 0.0, None
        while self._folder.path.exists():
            urgent = self._ranks.poll() or self._requests.has_news
            now = time.monotonic()
            ended_at = (ended_at or now) if self._has_job_ended() else None
            if ended_at is not None and now - ended_at > LAST_REPORT_SECONDS:
                break
            is_disabled = bool(self._ranks.views) and link is None and self._ranks.launch.settings.disable
            if is_disabled and ended_at is not None:
                break
            if link is None and self._ranks.views and not (is_disabled or self._ranks.awaits_init(now - started_at)):
                waited = now - started_at > GATHER_SECONDS or ended_at is not None
                source = choose_hub(self._folder, self._ranks, self._console, waited=waited)
                link = HubLink(source, self._console) if source else None
            if link is not None and link.source.is_vacant():
                link.move(LocalHub(self._folder, self._ranks, self._console, many_nodes=True, replaces=link.facts))
                self._outage_reporter.note_takeover(link.facts)
            if link is not None and (urgent or ended_at is not None or now >= report_at):
                reply = self._report(link, ended=ended_at is not None)
                retry_seconds = REPORT_SECONDS if link.ever_reached else POLL_SECONDS
                report_at = now + (reply.report_seconds if reply else retry_seconds)
                if ended_at is not None and self._is_last(link, reply):
                    break
                if reply is not None and reply.gap_seconds:
                    self._leave_gap(now + reply.gap_seconds)
                    report_at = 0.0
                    continue
            self._ranks.rest(report_at - time.monotonic())
        if link is not None:
            link.close()
        self._requests.close(CLOSE_SECONDS)
        self._sampler.close()
        self._folder.remove()
        self._console.close()

    def _leave_gap(self, ends_at: float) -> None:
        """Send no report until this time, unless the node stops being steady or the agent is woken."""
        look_at = time.monotonic() + LOOK_SECONDS
        while True:
            self._ranks.rest(min(look_at, ends_at) - time.monotonic())
            now = time.monotonic()
            if not self._ranks.collect() or now >= ends_at:
                return
            if now >= look_at:
                look_at = now + LOOK_SECONDS
                if not self._is_steady(now):
                    return

    def _is_steady(self, now: float) -> bool:
        """Whether reports may pause. They never do unless the hub is on this node, where it can wake the agent."""
        if not self._listener.is_connected:
            return False
        views, received = list(self._ranks.views.values()), self._signals.latest()
        has_capture = any(view.info.rank.profiled_steps for view in views) and self._folder.files(CAPTURE_SUFFIX)
        return (
            self._steady.look(views, self._gpus.latest(), now)
            and not (received and received.age_seconds < TERMINATING_SECONDS)
            and not (self._sampler.is_sampling or has_capture)
        )

    def _has_job_ended(self) -> bool:
        """Whether the ranks and their launcher are gone. After SIGTERM, the launcher gets only a few seconds.

        A launcher can get stuck as it shuts down, and the summary must come before the scheduler's SIGKILL.
        """
        received = self._signals.latest()
        terminating = received and received.number == signal.SIGTERM and received.age_seconds < TERMINATING_SECONDS
        return self._ranks.job_ended() or (bool(terminating) and self._ranks.gone_seconds() > LAUNCHER_SECONDS)

    def _is_last(self, link: HubLink, reply: Reply | None) -> bool:
        """Whether the agent of an ended node may exit. On rank 0's node it waits to print the summary."""
        if reply is None:
            return not link.may_yet_answer()
        has_lines = any(isinstance(request, PrintLine) for request in reply.requests)
        return reply.concluded or not (
            self._ranks.has_first() or has_lines or reply.needs_info or self._log.has_unsent()
        )

    def _report(self, link: HubLink, *, ended: bool) -> Reply | None:
        """Send one report and act on the reply. Returns None if there was no reply."""
        settings = self._ranks.launch.settings
        cards = self._gpus.latest()
        ranks = []
        for view, report in self._ranks.reports():
            wanted = gpus.wanted_by(settings.gpus, self._ranks.local_rank(view)) or view.info.rank.gpu_uuid
            gpu = cards.index_of(wanted)
            memory = view.memory.observe(report, cards.reading(gpu), view.info.rank.setup)
            ranks.append(replace(report, gpu=gpu, memory=memory))
        node = settings.node or socket.gethostname()
        now = time.monotonic()
        omits_hardware = now < self._hardware_at and not ended and not any(rank.ending for rank in ranks)
        is_alone = all(view.info.rank.one_node for view in self._ranks.views.values())
        network = None if is_alone else self._flows.latest(now, ranks)
        node_report = NodeReport(
            node=node,
            agent=self._name,
            ranks=tuple(ranks),
            gpus=() if omits_hardware else cards.readings,
            no_gpus=cards.problem,
            memory=read_node_memory(),
            links=() if omits_hardware else self._links.latest(now),
            network=None if omits_hardware else network,
            omits_hardware=omits_hardware,
            answers=self._requests.answers(),
            captures=self._captures.waiting(),
            samples=self._sampler.undelivered(list(self._ranks.views.values()), ranks, cards),
            points=node_points(view.figures for view in self._ranks.views.values()),
            script_metrics=self._script_metrics.undelivered(self._ranks.views.values()),
            is_tracked=is_tracked(view.figures for view in self._ranks.views.values()),
            is_steady=self._is_steady(now),
            has_console=self._ranks.has_first(),
            ended=ended,
            ends_job=link.source.is_local or not self._ranks.launch.elastic,
            launcher_ending=self._ranks.launcher_ending(),
            stop_signal=self._signals.latest(),
        )
        reply = link.send(self._log.attach(node_report, settings))
        if reply is not None:
            self._log.answered(reply)
            self._hardware_at = min(self._hardware_at if omits_hardware else math.inf, now + reply.hardware_seconds)
            self._ranks.delivered(reply)
            self._outage_reporter.note_hub_is_back()
            self._captures.delivered()
            self._script_metrics.delivered(hub_is_new=reply.needs_info)
            leave_tracker_update(self._folder, reply.tracker_update)
            self._sampler.delivered(hub_is_new=reply.needs_info)
            self._requests.serve(reply.requests, [view for view in self._ranks.views.values() if view.alive])
        else:
            self._log.unanswered(link.problem)
            if not link.may_yet_answer():
                self._outage_reporter.watch(node, link.facts, link.silent_seconds(), ranks, settings, ended=ended)
        return reply
