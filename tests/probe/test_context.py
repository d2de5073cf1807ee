"""The extension point for hooks: how they are found, and what the context does for them."""

import gc
import importlib
import importlib.util
import os
import sys
import threading
import weakref
from importlib.machinery import PathFinder, SourceFileLoader

import pytest
import torch

from rankwatch.probe import hooks
from rankwatch.probe.context import HookContext
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Live

NAMES = "engine", "bystander", "rankwatch.probe.hooks.plugged"


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A folder on the path, with two modules that nothing has imported."""
    (tmp_path / "engine.py").write_text("loader_at_start = __loader__\ndef save():\n    return 'saved'\n")
    (tmp_path / "bystander.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in NAMES:
        sys.modules.pop(name, None)


@pytest.fixture
def context(library):
    made = HookContext(join=lambda: None, join_world=lambda: None, chores=lambda: None)
    yield made
    made.imports.stop()


def awaited(context, name="engine"):
    seen = []
    context.when_imported(name, context.new_hook("test"), seen.append)
    return seen


def test_a_module_that_is_already_imported_is_wrapped_at_once(context):
    engine, finders = importlib.import_module("engine"), list(sys.meta_path)
    assert awaited(context) == [engine]
    assert sys.meta_path == finders


def test_a_later_import_is_wrapped_before_it_returns_and_leaves_no_trace(context):
    finders = list(sys.meta_path)
    context.when_imported("engine", context.new_hook("test"), lambda module: setattr(module, "save", lambda: "wrapped"))
    seen = awaited(context)
    assert "engine" not in sys.modules
    from engine import save

    engine = sys.modules["engine"]
    assert (save(), seen) == ("wrapped", [engine])
    assert {type(engine.__loader__), type(engine.__spec__.loader), type(engine.loader_at_start)} == {SourceFileLoader}
    assert sys.meta_path == finders
    importlib.reload(engine)
    context.imports.poll()
    assert seen == [engine]


def test_other_modules_and_missing_ones_are_imported_as_ever(context):
    seen = awaited(context, "no_such_engine")
    assert type(importlib.util.find_spec("bystander").loader) is SourceFileLoader
    assert importlib.util.find_spec("no_such_engine") is None
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("no_such_engine")
    assert seen == []


def test_looking_for_a_module_does_not_use_up_the_wait(context):
    seen = awaited(context)
    assert "def save" in importlib.util.find_spec("engine").loader.get_source("engine")
    assert seen == []
    assert seen == [importlib.import_module("engine")]


def test_an_import_that_raises_is_wrapped_only_once_it_succeeds(context, library):
    (library / "engine.py").write_text("raise OSError('no driver')")
    seen = awaited(context)
    with pytest.raises(OSError, match="no driver"):
        importlib.import_module("engine")
    assert seen == []
    (library / "engine.py").write_text("")
    assert seen == [importlib.import_module("engine")]


def test_a_fault_in_wrap_turns_the_hook_off_and_the_import_succeeds(context, capfd):
    context.when_imported("engine", context.new_hook("adapter"), lambda module: module.renamed)
    assert importlib.import_module("engine").save() == "saved"
    assert context.info.broken_hooks == ("adapter",)
    assert "turned off the adapter hook" in capfd.readouterr().err


def test_a_fault_on_another_thread_leaves_the_training_threads_wait_alone(watch):
    watched = watch(faults=("background",))
    watched.context.timeline.begin_wait(3)
    thread = threading.Thread(target=watched.context.new_hook("background").guarded(lambda: 1 / 0))
    thread.start()
    thread.join()
    assert watched.live[Live.OPERATION] == 3


def test_a_lazy_module_is_not_loaded_for_the_hooks_sake(context):
    seen = awaited(context)
    spec = importlib.util.find_spec("engine")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    engine = sys.modules["engine"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(engine)
    context.imports.poll()
    assert not seen
    assert (engine.save(), seen) == ("saved", [engine])


def test_another_import_hook_that_asks_every_finder_works_too(context, monkeypatch):
    class Theirs:
        def find_spec(self, name, path, target=None):
            others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
            return next(filter(None, others), None)

    monkeypatch.setattr(sys, "meta_path", [Theirs(), *sys.meta_path])
    seen = awaited(context)
    assert seen == [importlib.import_module("engine")]


def test_a_module_that_another_finder_loads_is_wrapped_after_the_next_step(library, watched, monkeypatch):
    seen = awaited(watched.context)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "meta_path", [PathFinder, *sys.meta_path])
        engine = importlib.import_module("engine")
    assert seen == []
    optimizer.step()
    assert seen == [engine]


def test_a_forked_child_has_its_own_state_and_wraps_only_after_its_own_init(library, watched):
    context, seen = watched.context, awaited(watched.context)
    parents = context.timeline, context.checks
    context.update_info(rank=3)
    if not (child := os.fork()):
        facts = [False]
        try:
            engine = importlib.import_module("engine")
            facts = [context.timeline not in parents, context.checks not in parents, context.info.rank == 0]
            facts += [seen == [], context.imports not in sys.meta_path]
            watched.probe.arm(Settings())
            facts += [seen == [engine]]
        finally:
            os._exit(0 if facts == [True] * 6 else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (context.timeline, context.checks, context.info.rank) == (*parents, 3)


def test_a_forked_child_frees_none_of_its_parents_cuda_events(watch):
    """Torch selects an event's GPU as it frees the event, which aborts a forked process."""
    watched, model = watch(gpu=True), torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(torch.randn(6, 4), 2):
        watched.device.spend("forward", 1.0)  # The GPU is behind, so every copy to the host is still under way.
        model(batch).sum().backward()
        optimizer.step()
    gc.collect()
    events = [weakref.ref(each) for each in gc.get_objects() if type(each) is watched.device.Event]
    watched.probe._after_fork()
    gc.collect()
    assert events and all(event() is not None for event in events)


def test_a_file_in_the_hooks_folder_is_a_hook(library, watch, monkeypatch):
    (folder := library / "more_hooks").mkdir()
    (folder / "plugged.py").write_text("def install(context, hook):\n    1 / 0\n")
    monkeypatch.setattr(hooks, "__path__", [*hooks.__path__, str(folder)])
    assert watch(faults=("plugged",)).context.info.broken_hooks == ("plugged",)


def test_hooks_keep_the_names_that_users_see(watched):
    released = "backward checkpoint checks collectives compile compiler exits garbage housekeeping layers loader"
    released += " optimizer profiler section step wrappers"
    assert {hook.name for hook in watched.probe.hooks} >= set(released.split())
