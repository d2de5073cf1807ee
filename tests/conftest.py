import os
import signal

import pytest
from support.jobs import Jobs

for name in [name for name in os.environ if name.startswith("RANKWATCH_")]:
    del os.environ[name]

# They need the packages of `make test-stacks` and `make test-trackers`, which name the folders.
collect_ignore = ["stacks", "trackers"]
# A shell starts a background command with SIGINT ignored, and the jobs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_skipped = []


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as launcher:
        yield launcher
    for log in tmp_path.glob("job-*/runs/*/*.log"):
        assert "ERROR base.guard:" not in log.read_text(), log.read_text()


@pytest.fixture(autouse=True)
def no_part_fails(request, caplog):
    """A guard swallows a detector's exception, and a test that expects silence would pass all the same."""
    yield
    failures = [record for record in caplog.get_records("call") if record.name == "rankwatch.base.guard"]
    assert not failures or request.node.get_closest_marker("breaks_a_part"), caplog.handler.format(failures[0])


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    from support.nvml import build

    return build(tmp_path_factory.mktemp("nvml"))


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test outside tests/gpu is skipped")
    parser.addoption("--core-jobs", action="store_true", help="of the real jobs in tests/e2e, run those marked core")


def pytest_itemcollected(item):
    if "jobs" in item.fixturenames:
        item.add_marker("real_job")


def pytest_collection_modifyitems(config, items):
    """A real job takes 10 to 60 seconds on two cores, and all of them together take over half an hour."""
    if config.getoption("--core-jobs"):
        jobs = [item for item in items if item.nodeid.startswith("tests/e2e/") and "jobs" in item.fixturenames]
        left_out = [item for item in jobs if not item.get_closest_marker("core")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_runtest_logreport(report):
    if report.skipped and not report.nodeid.startswith("tests/gpu/"):
        _skipped.append(report.nodeid)


pytest_collectreport = pytest_runtest_logreport


def pytest_sessionfinish(session):
    if _skipped and session.config.getoption("--no-skips"):
        print("\nskipped, which --no-skips forbids:", *_skipped, sep="\n  ")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
