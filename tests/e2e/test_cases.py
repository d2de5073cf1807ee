"""Each script in tests/cases is an ordinary job with one known fault or none. Its CASE says what is right."""

import ast

import pytest
from support.jobs import TESTS

CASES = sorted((TESTS / "cases").glob("*.py"))
# One of each kind, which `make test` runs. They are quick, and their verdicts hold on a busy machine.
CORE = {"crash_by_a_download", "hang_out_of_data", "healthy_growing_batches"}


def cases(*prefixes):
    return [
        pytest.param(path, id=path.stem, marks=[pytest.mark.core] if path.stem in CORE else [])
        for path in CASES
        if path.stem.startswith(prefixes)
    ]


def read_case(path):
    text = path.read_text()
    (node,) = (n for n in ast.parse(text).body if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "CASE")
    culprits = [number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# culprit")]
    return eval(ast.unparse(node.value)), culprits


@pytest.mark.parametrize("path", cases("healthy"))
def test_a_healthy_job_is_silent_and_counted_right(jobs, path):
    case, _ = read_case(path)
    settings = {"RANKWATCH_HANG_AFTER": case["hang_after"]} if "hang_after" in case else {}
    job = jobs.torchrun(path, ranks=case["ranks"], RANKWATCH_LINGER=600, **settings)
    job.until(lambda: job.metrics().samples, "a scrape")
    job.until(lambda: job.process.poll() is not None and job.said("finished after"), "the end")
    report, metrics = job.report(), job.metrics()
    assert [finding for finding in report["findings"] if finding["severity"] != "info"] == [], job.console
    assert (report["steps"], metrics.get("job_samples_total")) == (case["steps"], case["samples"])
    assert case.get("says", "") in job.console


@pytest.mark.parametrize("path", cases("slow", "unseen", "hang"))
def test_a_fault_gives_one_right_finding(jobs, path):
    case, culprits = read_case(path)
    settings = {"RANKWATCH_HANG_AFTER": 10} if case["expect"]["kind"] == "hang" else {}
    job = jobs.torchrun(path, ranks=case["ranks"], **settings)
    finding = job.until_finding(**case["expect"])
    if culprits:
        where = job.until(lambda: job.findings(id=finding["id"])[0]["where"], "the line")
        assert (where["file"], where["line"]) == (str(path), *culprits)
    job.until(lambda: job.said(finding["kind"].upper()), "the verdict")
    assert case.get("says", "") in job.console
    print(job.console)
    warnings = [found["id"] for found in job.findings() if found["severity"] != "info"]
    assert warnings == [finding["id"]] or (case.get("any_severity") and not warnings), job.console


@pytest.mark.parametrize("path", cases("crash"))
def test_a_crash_is_explained_below_the_launchers_output(jobs, path):
    case, culprits = read_case(path)
    job = jobs.torchrun(path, ranks=case["ranks"]).finish(status=1)
    last_words = job.console.rpartition("Root Cause")[2].partition("[rankwatch]")[2]
    print(last_words)
    (finding,) = job.report()["findings"]
    assert case["expect"].items() <= finding.items(), job.console
    assert not culprits or (finding["where"]["file"], finding["where"]["line"]) == (str(path), *culprits)
    assert case["says"] in last_words
    assert last_words.splitlines()[-1].startswith("  evidence")
