import pytest
from support.hardware import Scripted, card

from rankwatch.detectors.liveness import not_measuring
from rankwatch.schema.finding import Kind, Severity, State


def ecc(corrected, uncorrected):
    return {"ecc_errors": (("corrected", corrected), ("uncorrected", uncorrected))}


@pytest.mark.parametrize(
    ("ailment", "cause", "words"),
    [
        ({"xids": ((13, 1), (79, 1))}, "xid", "reported Xid 79 (fallen off the bus)"),
        (ecc(0, 2), "ecc", "had 2 uncorrected ECC errors"),
        ({"xids": ((140, 1),)}, "xid", "reported Xid 140 (an unrecovered ECC error)"),
        ({"xids": ((145, 1),), "recovery_action": "reset"}, "recovery", "needs a reset, says its driver"),
        ({"recovery_action": "reboot"}, "recovery", "needs its node rebooted, says its driver"),
        ({"lost": True}, "lost", "is lost to the driver"),
    ],
)
def test_a_fault_is_named_at_once_and_stays(ailment, cause, words):
    job = Scripted().run(5, cards=lambda _t: [card(0), card(1)]).run(1, cards=lambda _t: [card(0), card(1, **ailment)])
    finding = job.run(30).only()
    assert (finding.kind, finding.severity, finding.state) == (Kind.GPU_FAULT, Severity.CRITICAL, State.OPEN)
    assert (finding.ranks, finding.cause, finding.step) == ((1,), cause, 12)
    assert finding.summary == f"GPU 1 of node-0 {words}"


@pytest.mark.parametrize("xid", [46, 62, 109, 110, 136, 140, 143, 155, 156, 158])
def test_xids_that_call_for_a_reset(xid):
    assert f"Xid {xid} " in Scripted().run(1, cards=lambda _t: [card(0, xids=((xid, 1),)), card(1)]).only().summary


@pytest.mark.parametrize("action", [None, "none", "drain_and_reset"])
def test_nvlink_5_xids_are_no_fault_while_the_driver_lets_work_go_on(action):
    xids = tuple((xid, 1) for xid in range(144, 151))
    assert not Scripted().run(3, cards=lambda _t: [card(0, xids=xids, recovery_action=action), card(1)]).opened


def test_one_fault_with_many_signs_is_one_finding():
    job = Scripted().run(2, cards=lambda _t: [card(0), card(1, xids=((74, 1),))])
    job.run(2, cards=lambda _t: [card(0, xids=((74, 3),)), card(1, xids=((74, 1),), lost=True)])
    assert job.only().ranks == (0, 1)
    assert ("also", "GPU 1 of node-0 is lost to the driver and reported Xid 74 (an NVLink error)") in job.only().details


def test_the_applications_xids_old_or_corrected_errors_and_another_jobs_card_are_innocent():
    def cards(t):
        return [card(0, xids=((13, t), (31, 1), (43, 1), (45, 1))), card(1, **ecc(t, 4)), card(2, lost=True)]

    assert not Scripted().run(10, cards=cards).opened


def test_a_card_that_stays_silent_is_no_fault_but_is_said():
    job = Scripted().run(1, cards=lambda _t: [card(0, silent_seconds=6), card(1, silent_seconds=40)])
    assert not job.opened
    (finding,) = not_measuring.detect(job.job, [])
    assert finding.summary == "NVML has stopped answering for GPU 1 of node-0"
