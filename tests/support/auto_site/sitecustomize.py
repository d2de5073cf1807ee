"""On PYTHONPATH, this has Python run the checkout's `rankwatch-auto.pth`, as it would an installed one."""

import site
from pathlib import Path

site.addsitedir(str(Path(__file__).parents[3] / "src"))
