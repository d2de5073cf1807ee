"""Prints a benchmark's checks, and gives its exit status."""


def conclude(checks):
    """Print whether each check passed, and return the exit status."""
    for check, passed in checks.items():
        print("ok  " if passed else "FAIL", check)
    return 0 if all(checks.values()) else 1
