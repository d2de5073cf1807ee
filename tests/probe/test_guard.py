import signal
from functools import partial

import pytest

from rankwatch.probe.guard import Hook


class Preempt:
    def __call__(self, *_arguments):
        raise RuntimeError("preempted")


@pytest.mark.parametrize("preempt", [Preempt.__call__, Preempt().__call__, Preempt(), partial(Preempt(), "state")])
def test_a_signal_handlers_exception_reaches_the_script_and_leaves_the_hook_on(preempt):
    hook, before = Hook("test", lambda *_: None), signal.signal(signal.SIGUSR1, preempt)
    try:
        with pytest.raises(RuntimeError, match="preempted"):
            hook.guarded(signal.raise_signal)(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert hook.on
    assert (hook.guarded(lambda: 1 / 0)(), hook.on) == (None, False)
