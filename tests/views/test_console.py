import pytest

from rankwatch.schema.status import JobEnding, JobPhase, Outcome, Status
from rankwatch.views.console import ending_text


def status(state, ending=None):
    return Status(run="run", state=state, started_at=0, updated_at=9, ending=ending)


@pytest.mark.parametrize(
    ("outcome", "signal", "text"),
    [
        (Outcome.FINISHED, None, "finished"),
        (Outcome.FAILED, None, "failed"),
        (Outcome.FAILED, "SIGSEGV", "failed with SIGSEGV"),
        (Outcome.CANCELLED, "SIGTERM", "was stopped by SIGTERM"),
        (Outcome.CANCELLED, "SIGKILL", "was killed by SIGKILL"),
        (Outcome.CANCELLED, None, "was stopped"),
        (Outcome.HUNG, "SIGTERM", "hung and was then stopped by SIGTERM"),
        (Outcome.HUNG, None, "hung and then ended"),
    ],
)
def test_an_ending_names_its_signal(outcome, signal, text):
    assert ending_text(status(JobPhase.FAILED, JobEnding(outcome=outcome, signal=signal, at=9))) == text


@pytest.mark.parametrize(
    ("state", "text"),
    [(JobPhase.FINISHED, "finished"), (JobPhase.FAILED, "was cut short"), (JobPhase.RUNNING, "was last seen running")],
)
def test_a_status_with_no_ending_goes_by_its_state(state, text):
    assert ending_text(status(state)) == text
