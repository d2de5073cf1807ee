"""Watches a multi-GPU PyTorch job, and says which rank is slow or stuck."""

from rankwatch.api import count, init, section, step
from rankwatch.schema.errors import SettingError
from rankwatch.schema.version import __version__

__all__ = ["SettingError", "__version__", "count", "init", "section", "step"]
