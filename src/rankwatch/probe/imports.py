"""Calls a function once the script has imported a module, without importing that module itself."""

import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

OnImport = Callable[[ModuleType], object]


class ImportWatcher:
    """A finder on `sys.meta_path`, for as long as some module is awaited. It declines every other module.

    An awaited module is found and loaded by whatever would have done so anyway, and ends up with its own loader.
    """

    def __init__(self) -> None:
        self._awaited: dict[str, list[OnImport]] = {}
        self._finding: set[str] = set()
        self._running = True

    def watch(self, name: str, on_import: OnImport) -> None:
        """Call `on_import` once with the module: at once if it is loaded, else before its import statement returns."""
        self._awaited.setdefault(name, []).append(on_import)
        self.poll()
        self._update_meta_path()

    def poll(self) -> None:
        """Handle awaited modules that were loaded without this finder, as by one that was put ahead of it."""
        for name in self._awaited.keys() & sys.modules.keys():
            if _is_loaded(sys.modules.get(name)):
                self._notify(name)

    def stop(self) -> None:
        """Leave `sys.meta_path`, and call nothing until `start`."""
        self._running = False
        self._update_meta_path()

    def start(self) -> None:
        """Undo `stop`, and handle the modules that were imported meanwhile."""
        self._running = True
        self.poll()
        self._update_meta_path()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Another library's import hook may ask all the finders in turn, as this one does, and so call back here.
        if name not in self._awaited or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _NotifyingLoader(spec, lambda: self._notify(name))
            spec.loader = loader
        return spec

    def _notify(self, name: str) -> None:
        if self._running and (module := sys.modules.get(name)) is not None:
            for on_import in self._awaited.pop(name, ()):
                on_import(module)
            self._update_meta_path()

    def _update_meta_path(self) -> None:
        needed = self._running and bool(self._awaited)
        if needed and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        elif not needed and self in sys.meta_path:
            # A new list, since removing an item would make another thread's import skip a finder.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs, and reports when it has run without raising."""

    def __init__(self, spec: ModuleSpec, on_loaded: Callable[[], None]) -> None:
        self._spec, self._on_loaded = spec, on_loaded
        self._loader: Any = spec.loader

    def exec_module(self, module: ModuleType) -> None:
        loader: object = self._spec.loader
        if loader is self:
            self._spec.loader = self._loader
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._on_loaded()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)  # A copy has no `_loader` at first.


def _is_loaded(module: object) -> bool:
    """Whether the module's code has run to its end. Reading any attribute of a `LazyLoader`'s module would run it."""
    if module is None or type(module).__module__ == "importlib.util":
        return False
    return not getattr(inspect.getattr_static(module, "__spec__", None), "_initializing", False)
