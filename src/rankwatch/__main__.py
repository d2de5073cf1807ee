"""`python -m rankwatch` is the `rankwatch` command."""

import sys

from rankwatch.cli.main import main

sys.exit(main())
