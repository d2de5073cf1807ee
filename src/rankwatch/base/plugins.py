"""Finds detectors, sinks, readers and request handlers by listing their folder, so that adding one edits no list."""

import importlib
import pkgutil
from types import ModuleType


def modules_with(attribute: str, package: str) -> list[ModuleType]:
    """The modules of a package and its subpackages that define `attribute`, in the order of their names."""
    found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    modules = (importlib.import_module(name) for name in sorted(each.name for each in found if not each.ispkg))
    return [module for module in modules if hasattr(module, attribute)]
