import signal

import pytest

from rankwatch.probe.guard import Hook


def test_a_signal_handlers_exception_reaches_the_script_and_leaves_the_hook_on():
    def preempt(_number, _frame):
        raise RuntimeError("preempted")

    hook, before = Hook("test", lambda *_: None), signal.signal(signal.SIGUSR1, preempt)
    try:
        with pytest.raises(RuntimeError, match="preempted"):
            hook.guarded(signal.raise_signal)(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert hook.on
    assert (hook.guarded(lambda: 1 / 0)(), hook.on) == (None, False)
