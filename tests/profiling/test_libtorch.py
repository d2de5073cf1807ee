import pytest
import torch

from rankwatch.profiling import libtorch

pytestmark = pytest.mark.skipif(not libtorch.is_supported(), reason="this torch's profiler can't be detached")


def test_an_exception_in_libtorch_is_raised_and_does_not_abort_the_process():
    with pytest.raises(RuntimeError, match="not enabled"), libtorch.stopped_profiler():
        pass
    with pytest.raises(RuntimeError):
        libtorch.leave_profiler()


def test_an_exception_while_saving_is_raised_and_the_profiler_works_afterwards(tmp_path):
    for _ in range(2):
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]).start()
        torch.ones(1).neg()
        libtorch.leave_profiler()
        torch.autograd.profiler._run_on_profiler_stop()
        torch.ones(1).exp()
        with libtorch.stopped_profiler() as save:
            save(str(tmp_path / "trace.json"))
            with pytest.raises(RuntimeError, match="already saved"):
                save(str(tmp_path / "again.json"))
        text = (tmp_path / "trace.json").read_text()
        assert (text.count('"aten::neg"'), text.count('"aten::exp"')) == (1, 0)


@pytest.mark.parametrize(("name", "value"), [("RELEASES", ("1.0.",)), ("MACHINE", "other"), ("_SAVE", "missing")])
def test_any_other_torch_is_left_alone(monkeypatch, name, value):
    monkeypatch.setattr(libtorch, name, value)
    assert not libtorch.is_supported()
