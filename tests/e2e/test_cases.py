"""Each script in tests/cases is an ordinary job with one known fault or none. Its CASE says what is right."""

import ast

import pytest
from support.jobs import TESTS

CASES = sorted((TESTS / "cases").glob("*.py"))


def read_case(path):
    text = path.read_text()
    (node,) = (n for n in ast.parse(text).body if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "CASE")
    culprits = [number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# culprit")]
    return eval(ast.unparse(node.value)), culprits


@pytest.mark.parametrize("path", [path for path in CASES if path.stem.startswith("healthy")], ids=lambda p: p.stem)
def test_a_healthy_job_is_silent_and_counted_right(jobs, path):
    case, _ = read_case(path)
    job = jobs.torchrun(path, ranks=case["ranks"], RANKWATCH_LINGER=600)
    job.until(lambda: job.metrics().samples, "a scrape")
    job.until(lambda: job.process.poll() is not None and job.said("finished after"), "the end")
    report, metrics = job.report(), job.metrics()
    assert [finding for finding in report["findings"] if finding["severity"] != "info"] == [], job.console
    assert (report["steps"], metrics.get("job_samples_total")) == (case["steps"], case["samples"])


@pytest.mark.parametrize("path", [path for path in CASES if not path.stem.startswith("healthy")], ids=lambda p: p.stem)
def test_a_fault_gives_one_right_finding(jobs, path):
    case, culprits = read_case(path)
    job = jobs.torchrun(path, ranks=case["ranks"])
    finding = job.until_finding(**case["expect"])
    if culprits:
        where = job.until(lambda: job.findings(id=finding["id"])[0]["where"], "the line")
        assert (where["file"], where["line"]) == (str(path), *culprits)
    job.until(lambda: job.said(finding["kind"].upper()), "the verdict")
    print(job.console)
    warnings = [found["id"] for found in job.findings() if found["severity"] != "info"]
    assert warnings == [finding["id"]] or (case.get("any_severity") and not warnings), job.console
