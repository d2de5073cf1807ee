"""Keeps OpenSSL and unused compressors out of the agent and the hub, which talk plain HTTP and read no archives.

The standard library and aiohttp load them if they can, and work without them. OpenSSL takes about 5 MB in a process,
and the certificates that aiohttp reads for its client take another 3.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_OPTIONAL = ("ssl", "bz2", "lzma")
# Python's own hash functions, which `hashlib` uses in place of OpenSSL's. Builds for FIPS leave them out.
_OWN_HASHES = ("_md5", "_sha1", "_sha3", *(("_sha2",) if sys.version_info >= (3, 12) else ("_sha256", "_sha512")))
_HTTPS_CLIENTS = ("http.client", "urllib.request")  # Each defines its HTTPS classes only if it can import `ssl`.


@contextmanager
def lean_imports() -> Iterator[None]:
    """Modules that are first imported in this block find no OpenSSL, bz2 or lzma. Use it before any thread starts.

    Later imports find them all, and get an `http.client` and a `urllib.request` that can use HTTPS. asyncio and aiohttp
    stay without TLS.
    """
    names = (*_OPTIONAL, "_hashlib") if all(map(find_spec, _OWN_HASHES)) else _OPTIONAL
    hidden = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes the import raise ImportError.
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        if "ssl" in hidden:
            for name in _HTTPS_CLIENTS:
                _forget(name)


def _forget(name: str) -> None:
    """Make the next import of a submodule run it again. Modules that have imported names from it keep those."""
    if sys.modules.pop(name, None) is not None:
        package, _, attribute = name.rpartition(".")
        delattr(sys.modules[package], attribute)
