"""What users see of each scripted job: the console, the findings, the status and the metrics."""

import json

import pytest
from support import golden, scenarios

# Checked apart from the golden files, so that rewriting those can't hide a scenario that has lost its fault.
EXPECTED_KINDS = {
    scenarios.healthy: [],
    scenarios.straggler: ["straggler"],
    scenarios.hang: ["hang"],
    scenarios.crash: ["rank_lost"],
    scenarios.lr_mismatch: ["lr_mismatch"],
    scenarios.gpu_faults: ["gpu_fault", "gpu_throttled"],
    scenarios.memory_faults: ["memory_leak", "memory_pressure"],
    scenarios.past_series_ranks: ["straggler"],
}
WITH_EVERY_SERIES = ("healthy", "past_series_ranks")  # The others pin the job's, the node's and the culprit's.


@pytest.fixture(scope="module", params=EXPECTED_KINDS, ids=lambda scenario: scenario.__name__)
def scenario(request):
    return request.param


@pytest.fixture(scope="module")
def job(scenario):
    return scenario()


def test_console(scenario, job):
    golden.check(f"hub/{scenario.__name__}/console.txt", job.console)


def test_findings(scenario, job):
    body = json.loads(job.responses["/api/v1/findings"])
    assert sorted(finding["kind"] for finding in body["findings"]) == EXPECTED_KINDS[scenario]
    golden.check_json(f"hub/{scenario.__name__}/findings.json", body)


def test_status(scenario, job):
    status = json.loads(job.responses["/api/v1/status"])
    assert [rank["rank"] for rank in status["ranks"]] == list(range(status["world_size"]))
    status["ranks"] = [status["ranks"][rank] for rank in (0, scenarios.CULPRIT)]  # The rest are like rank 0.
    golden.check_json(f"hub/{scenario.__name__}/status.json", status)


def test_metrics(scenario, job):
    def keep(labels):
        is_culprits = labels.get("rank", str(scenarios.CULPRIT)) == str(scenarios.CULPRIT) and "link" not in labels
        return is_culprits or "kind" in labels or scenario.__name__ in WITH_EVERY_SERIES

    golden.check(f"hub/{scenario.__name__}/metrics.txt", golden.metrics_text(job.responses["/metrics"], keep))
