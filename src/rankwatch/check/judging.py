"""Turns a check's evidence into findings, and the list of nodes to exclude."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import median_high

from rankwatch.base.text import amount, bandwidth, name_ranks, plural
from rankwatch.check.pairing import Standing
from rankwatch.check.records import DeviceResult, Evidence, PairTest, Verdict
from rankwatch.detectors.hardware.cards import COOLING_ADVICE, throttling
from rankwatch.detectors.hardware.gpu_fault import faults_of
from rankwatch.detectors.speed import slow_link
from rankwatch.schema.finding import Finding, Kind, Place, Severity

# A device is slow under this share of its peers' median speed. Healthy GPUs of one model differ by up to a tenth, and a
# CPU core runs at half its speed while its other hardware thread is busy.
SLOW_GPU_SHARE, SLOW_CPU_SHARE = 0.8, 0.4
LISTED_PAIRS = 3
_EXCLUDE = "Exclude that node."
_SETUP_ADVICE = "Check NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME and the firewall. NCCL_DEBUG=INFO shows more."


def working_nodes(evidence: Evidence) -> list[int]:
    """The nodes whose ranks all answer, and have a device that works. Only they can take part in an all-reduce."""
    has_gpus = evidence.has_gpus

    def works(rank: int) -> bool:
        device = evidence.devices.get(rank)
        return rank not in evidence.silent and device is not None and _breakdown(device, has_gpus) is None

    return [number for number, node in evidence.nodes.items() if all(map(works, node.ranks))]


def verdict_of(evidence: Evidence, standing: Standing, backend: str) -> Verdict:
    judge = _Judge(evidence, standing)
    numbers: Counter[Kind] = Counter()
    findings = []
    for finding in (*judge.silence(), *judge.devices(), *judge.sizes(), *judge.network()):
        numbers[finding.kind] += 1
        findings.append(replace(finding, id=f"{finding.kind.value}-{numbers[finding.kind]}"))
    ranks = sum(len(node.ranks) for node in evidence.nodes.values())
    return Verdict(
        findings=tuple(findings),
        exclude=tuple(sorted({node for finding in findings for node in finding.nodes})),
        heading=f"checked {plural(ranks, 'rank')} on {plural(len(evidence.nodes), 'node')}",
        rows=tuple(judge.measurements(backend)),
        pairs=tuple(judge.describe(test) for test in evidence.tests),
    )


class _Judge:
    def __init__(self, evidence: Evidence, standing: Standing) -> None:
        self._evidence, self._standing = evidence, standing
        self._speeds: dict[str, list[float]] = {}  # By model.
        for device in evidence.devices.values():
            if device.flops:
                self._speeds.setdefault(device.model, []).append(device.flops)

    def silence(self) -> Iterator[Finding]:
        """A finding for each node with ranks that never started or stopped answering."""
        silent = self._evidence.silent
        for number, node in sorted(self._evidence.nodes.items()):
            if ranks := [rank for rank in node.ranks if rank in silent]:
                stage = silent[ranks[0]]
                what = "never started the check" if stage == "start" else f"stopped answering in the {stage}"
                advice = "Exclude that node. If it is only slow to import torch, run the check with a longer --timeout."
                summary = f"{self._name(number)} {what}"
                yield self._finding(Kind.HANG, [number], summary, advice if stage == "start" else _EXCLUDE, ranks)

    def devices(self) -> Iterator[Finding]:
        """A finding for each node and kind of fault."""
        evidence, has_gpus = self._evidence, self._evidence.has_gpus
        usual = {model: median_high(speeds) for model, speeds in self._speeds.items()}
        widths = [
            each.reading.pcie_width for each in evidence.devices.values() if each.reading and each.reading.pcie_width
        ]
        usual_width = median_high(widths or [0])
        for number, node in sorted(evidence.nodes.items()):
            found: dict[Kind, list[tuple[int, str, str]]] = {}
            for device in filter(None, map(evidence.devices.get, node.ranks)):
                if fault := _device_fault(device, has_gpus, usual.get(device.model, 0.0), usual_width):
                    who = f"GPU {device.reading.index}" if device.reading else f"rank {device.rank}"
                    text = f"{who} of {self._name(number)} {fault[2]}"
                    found.setdefault(fault[0], []).append((device.rank, fault[1], text))
            for kind, faults in found.items():
                ranks, causes, texts = zip(*faults, strict=True)
                advice = COOLING_ADVICE if kind is Kind.GPU_THROTTLED else _EXCLUDE
                finding = self._finding(kind, [number], texts[0], advice, ranks, [("also", text) for text in texts[1:]])
                yield replace(finding, cause=causes[0])

    def sizes(self) -> Iterator[Finding]:
        """A finding for each node with fewer ranks than usual. Under `--nproc-per-node=gpu`, it has lost a GPU."""
        nodes = self._evidence.nodes
        usual = median_high(len(node.ranks) for node in nodes.values())
        for number, node in sorted(nodes.items()) if self._evidence.has_gpus else ():
            if len(node.ranks) < usual and node.name is not None:
                summary = f"{node.name} has {plural(len(node.ranks), 'GPU')} in use, and other nodes have {usual}"
                yield replace(self._finding(Kind.GPU_FAULT, [number], summary, _EXCLUDE), cause="lost")

    def network(self) -> Iterator[Finding]:
        """A finding for each node that the all-reduces show to be bad, then for bad pairs that no one node explains."""
        standing = self._standing
        bad = set(standing.bad())
        for number in sorted(bad):
            yield self._bad_node(number)
        left = [test for test in standing.tests if not standing.is_good(test) and bad.isdisjoint(test.nodes)]
        for test in left:
            if not test.is_correct:  # Corruption comes and goes, so one good test clears neither node.
                summary = f"an all-reduce on {self._names(test)} gave wrong sums"
                advice = "Exclude both nodes." if len(test.nodes) > 1 else _EXCLUDE
                yield replace(self._finding(Kind.GPU_FAULT, test.nodes, summary, advice), cause="wrong_sum")
        # A slow pair of two good nodes is only a longer path through the network.
        unclear = [test for test in left if test.is_correct and (test.error or standing.cleared.isdisjoint(test.nodes))]
        if unclear:
            summary = f"all-reduces on {plural(len(unclear), 'set')} of nodes went badly, and no one node explains it"
            rows = [("pair", f"{self._names(test)}: {_outcome(test)}") for test in unclear[:LISTED_PAIRS]]
            if len(standing.nodes) < 3:
                summary = f"the all-reduce on {self._names(unclear[0])} failed"
            yield replace(
                self._finding(Kind.SLOW_LINK, [], summary, _SETUP_ADVICE, rows=rows), severity=Severity.CRITICAL
            )

    def measurements(self, backend: str) -> Iterator[tuple[str, str]]:
        for model, speeds in sorted(self._speeds.items()):
            yield "matmul", f"{_flops(median_high(speeds))} on {model}, and {_flops(min(speeds))} on the slowest"
        standing = self._standing
        if speeds := [test.bus_bytes_per_second for test in standing.tests if test.bus_bytes_per_second]:
            text = f"{bandwidth(standing.usual_bytes_per_second or 0.0)} of bus bandwidth on {backend}"
            if len(speeds) > 1:
                tests = f"{len(speeds):,} pairs, in {plural(self._evidence.rounds, 'round')}"
                yield "network", f"{text}, and {bandwidth(min(speeds))} in the slowest of {tests}"
            else:
                yield "network", f"{text}. Finding a slow node takes three nodes or more."

    def describe(self, test: PairTest) -> dict[str, object]:
        return {
            "nodes": [self._name(number) for number in test.nodes],
            "bus_bytes_per_second": test.bus_bytes_per_second,
            "sums_are_correct": test.is_correct,
            "error": test.error,
        }

    def _bad_node(self, number: int) -> Finding:
        name, tests = self._name(number), self._standing.tests_of[number]
        rows = [("pair", f"{self._names(test)}: {_outcome(test)}") for test in tests]
        if not all(test.is_correct for test in tests):
            finding = self._finding(
                Kind.GPU_FAULT, [number], f"all-reduces with {name} give wrong sums", _EXCLUDE, None, rows
            )
            return replace(finding, cause="wrong_sum")
        best, usual = max(test.bus_bytes_per_second or 0.0 for test in tests), self._standing.usual_bytes_per_second
        if not (best and usual):
            finding = self._finding(
                Kind.SLOW_LINK, [number], f"all-reduces with {name} fail", slow_link.ADVICE, None, rows
            )
            return replace(finding, severity=Severity.CRITICAL)
        summary = f"all-reduces with {name} reach {bandwidth(best)}, and those without it {bandwidth(usual)}"
        return self._finding(Kind.SLOW_LINK, [number], summary, slow_link.ADVICE, None, rows)

    def _finding(
        self,
        kind: Kind,
        numbers: Iterable[int],
        summary: str,
        advice: str,
        ranks: Iterable[int] | None = None,
        rows: Iterable[tuple[str, str]] = (),
    ) -> Finding:
        """A finding about these nodes, and by default about all their ranks."""
        nodes, devices = [self._evidence.nodes[number] for number in numbers], self._evidence.devices
        wanted = None if ranks is None else set(ranks)
        places = tuple(
            Place(rank, node.name, reading.index if rank in devices and (reading := devices[rank].reading) else None)
            for node in nodes
            for rank in node.ranks
            if wanted is None or rank in wanted
        )
        names = tuple(sorted({node.name for node in nodes if node.name}))
        culprit = name_ranks(place.rank for place in places) + (f" ({', '.join(names)})" if names else "")
        return Finding(
            kind=kind,
            severity=Severity.CRITICAL if kind in (Kind.HANG, Kind.GPU_FAULT) else Severity.WARNING,
            ranks=tuple(place.rank for place in places),
            nodes=names,
            summary=summary,
            advice=advice,
            details=(*([("culprit", culprit)] if places else ()), *rows),
            places=places,
        )

    def _name(self, number: int) -> str:
        return self._evidence.nodes[number].name or f"the node with node rank {number}"

    def _names(self, test: PairTest) -> str:
        return " and ".join(map(self._name, test.nodes))


def _breakdown(device: DeviceResult, has_gpus: bool) -> tuple[str, str] | None:
    """The cause and the description of a fault that makes a device unusable."""
    if device.error is not None:
        return "error", f"failed a matrix product: {device.error}"
    if not device.is_correct:
        return "wrong_product", "computed a matrix product wrongly"
    return ("lost", "sees no GPU, and other ranks do") if has_gpus and not device.is_gpu else None


def _device_fault(
    device: DeviceResult, has_gpus: bool, usual_flops: float, usual_width: int
) -> tuple[Kind, str, str] | None:
    """The kind, the cause and the description of a device's most serious fault."""
    reading = device.reading
    if fault := next(iter(faults_of(reading) if reading else ()), None) or _breakdown(device, has_gpus):
        return Kind.GPU_FAULT, *fault
    if reading and reading.slowed_by:
        return Kind.GPU_THROTTLED, reading.slowed_by[0].replace(" ", "_"), f"is {throttling(reading)}"
    if device.flops < (SLOW_GPU_SHARE if device.is_gpu else SLOW_CPU_SHARE) * usual_flops:
        text = f"multiplies matrices at {_flops(device.flops)}, and its peers at {_flops(usual_flops)}"
        return Kind.STRAGGLER, "matmul", text
    if reading and reading.pcie_width and reading.pcie_width < usual_width:
        return Kind.STRAGGLER, "pcie", f"has {reading.pcie_width} PCIe lanes, and its peers have {usual_width}"
    return None


def _outcome(test: PairTest) -> str:
    return test.error or (bandwidth(test.bus_bytes_per_second or 0.0) if test.is_correct else "wrong sums")


def _flops(flops: float) -> str:
    return f"{amount(flops / 1e12)} TFLOPS" if flops >= 1e12 else f"{amount(flops / 1e9)} GFLOPS"
