"""The scripts tests/cases/change_*.py come in pairs: a job that goes wrong as it runs, and one that only seems to.

A CASE has the fields of the one warning to `expect`, what the console `says` of it, the cause of an `info` about new
work, and a kind of warning that is `also` right.
"""

import ast
import json

import pytest
from support.jobs import TESTS, line_of, rankwatch

SCRIPTS = {path: path.read_text() for path in sorted((TESTS / "cases").glob("change_*.py"))}


def scripts(*, faulty):
    return [pytest.param(path, id=path.stem) for path, text in SCRIPTS.items() if ('"expect"' in text) is faulty]


def case_of(path):
    (node,) = (
        n for n in ast.parse(SCRIPTS[path]).body if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "CASE"
    )
    return ast.literal_eval(node.value)


def warnings(findings, case):
    return [each for each in findings if each["severity"] != "info" and each["kind"] != case.get("also")]


def new_work(findings):
    return [each["cause"] for each in findings if each["kind"] == "work_changed"]


@pytest.mark.parametrize("path", scripts(faulty=True))
def test_the_fault_gives_one_warning(jobs, path):
    case, job = case_of(path), jobs.torchrun(path)
    finding = job.until_finding(**case["expect"])
    if "# culprit" in SCRIPTS[path]:
        where = job.until(lambda: job.findings(id=finding["id"])[0]["where"], "the line")
        assert (where["file"], where["line"]) == (str(path), line_of(path, "# culprit"))
    job.until(lambda: job.said(finding["kind"].upper()) and case.get("says", "") in job.console, "the verdict")
    print(job.console)
    assert [each["id"] for each in warnings(job.findings(), case)] == [finding["id"]]
    assert new_work(job.findings()) == ([case["info"]] if "info" in case else [])


@pytest.mark.parametrize("path", scripts(faulty=False))
def test_its_twin_gives_none_live_or_afterwards(jobs, path):
    case, job = case_of(path), jobs.torchrun(path).finish()
    print(job.console)
    for findings in (job.report()["findings"], json.loads(rankwatch("analyze", job.runs, "--json").stdout)["findings"]):
        assert warnings(findings, case) == []
        assert new_work(findings) == ([case["info"]] if "info" in case else [])
