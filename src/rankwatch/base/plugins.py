"""Finds detectors, sinks, readers and request handlers by listing their folder, so that adding one edits no list."""

import importlib
import pkgutil
from types import ModuleType


def module_names(package: str) -> list[str]:
    """The full names of the modules of a package and its subpackages, sorted. The modules are not imported."""
    found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    return sorted(each.name for each in found if not each.ispkg)


def modules_with(attribute: str, package: str, *, skip: str | None = None) -> list[ModuleType]:
    """The modules of a package and its subpackages that define `attribute`, in the order of their names.

    The modules of the subpackage `skip` are not imported.
    """
    names = [name for name in module_names(package) if skip is None or not name.startswith(f"{package}.{skip}.")]
    modules = map(importlib.import_module, names)
    return [module for module in modules if hasattr(module, attribute)]
