"""Each `drift_` script in tests/cases trains wrongly and raises no error. With TWIN set, it is its innocent twin."""

import ast

import pytest
from support.jobs import TESTS

CASES = [pytest.param(path, id=path.stem) for path in sorted((TESTS / "cases").glob("drift_*.py"))]
SPEED_KINDS = "straggler,imbalance,slowdown,input_bound"  # The steps are too short to be timed on a busy machine.


def run(jobs, path, **env):
    (node,) = (n for n in ast.parse(path.read_text()).body if ast.unparse(n).startswith("CASE = "))
    case = ast.literal_eval(node.value)
    job = jobs.torchrun(path, ranks=case["ranks"], RANKWATCH_IGNORE=SPEED_KINDS, **env).finish()
    print(job.console)
    return case, job.console, [finding for finding in job.report()["findings"] if finding["severity"] != "info"]


@pytest.mark.parametrize("path", CASES)
def test_a_fault_gives_one_right_finding(jobs, path):
    case, console, warnings = run(jobs, path)
    assert len(warnings) == 1 and case["expect"].items() <= warnings[0].items()
    assert case["says"] in console


@pytest.mark.parametrize("path", CASES)
def test_its_twin_is_silent(jobs, path):
    assert run(jobs, path, TWIN=1)[2] == []
