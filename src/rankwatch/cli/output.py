"""Makes the commands' output safe in any locale."""

import io
import sys


def replace_unencodable() -> None:
    """Make `print` write `?` for a character that stdout's encoding lacks, instead of raising."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def print_json(content: object, *, compact: bool = False) -> None:
    """Print JSON in UTF-8 whatever the locale is, so that no character is replaced."""
    import msgspec

    from rankwatch.runs.run_folder import as_json

    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(content) + b"\n" if compact else as_json(content))
    sys.stdout.buffer.flush()
