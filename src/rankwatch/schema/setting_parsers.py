"""Turns the value of a keyword or an environment variable into that of a setting.

A parser refuses a value with a ValueError whose message completes the sentence "RANKWATCH_X must be …".
"""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from rankwatch.base.records import Record
from rankwatch.schema.finding import Kind
from rankwatch.schema.profile import MIN_EVERY

MAX_NAME_LENGTH = 200  # A name becomes a label and, with a suffix, a file name of at most 255 bytes.
MIN_TOKEN_LENGTH = 8  # A shorter one is too easy to guess.
MAX_URL_LENGTH = 2000  # What nearly every server and proxy accepts.
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
TRACKERS = ("wandb", "mlflow")
WEBHOOK_SERVICES = ("slack", "discord", "teams", "generic")
# The numbers are the values of `logging.DEBUG` and the rest, which a script may pass to `init()`.
_LOG_LEVEL_ALIASES = {"warn": "warning", **dict(zip(("10", "20", "30", "40", "50"), LOG_LEVELS, strict=True))}


class Address(Record):
    host: str
    port: int

    @property
    def is_every_interface(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def reached_at(self, host: str) -> "Address":
        """The address to connect to: with `host` in place of 0.0.0.0 or ::, and otherwise unchanged."""
        return Address(host, self.port) if self.is_every_interface else self

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("some text")
    if re.search("[\0\ud800-\udfff]", str(value)):
        raise ValueError("valid UTF-8 text with no NUL")
    return str(value).strip()


def parse_name(value: object) -> str:
    if len(name := parse_text(value)) > MAX_NAME_LENGTH:
        raise ValueError(f"at most {MAX_NAME_LENGTH} characters")
    return name


def parse_token(value: object) -> str:
    if not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},{MAX_NAME_LENGTH}}}", token := parse_text(value)):
        raise ValueError(f"{MIN_TOKEN_LENGTH} to {MAX_NAME_LENGTH} ASCII characters with no space")
    return token


def parse_url(value: object) -> str:
    host = r"(\[[0-9a-f:.]+\]|[\w-]+(\.[\w-]+)*\.?)"
    match = re.fullmatch(
        rf"(?ai)https?://([\w%:.~!$&*+=-]+@)?{host}(:(\d{{1,5}}))?([/?][!-~]*)?", url := parse_text(value)
    )
    if not match or int(match[5] or 0) > 65535 or len(url) > MAX_URL_LENGTH:
        raise ValueError(f"an http:// or https:// URL of at most {MAX_URL_LENGTH} ASCII characters with no space")
    return url


def parse_address(value: object) -> Address:
    pattern = r"(?:http://)?(?:(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*)):)?(\d{1,5})/?"
    match = re.fullmatch(pattern, str(value).strip(), re.ASCII)
    if not match or int(match[3]) > 65535:
        raise ValueError("HOST:PORT, such as 0.0.0.0:29590")
    return Address(match[1] or match[2] or ("0.0.0.0" if match[2] == "" else "127.0.0.1"), int(match[3]))


def _number(value: object) -> float:
    """NaN if the value is no number, so that it is outside every range."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def parse_seconds(value: object) -> float:
    if not 0 <= (seconds := _number(value)) < math.inf:
        raise ValueError("a number of seconds, 0 or more")
    return seconds


def parse_positive_seconds(value: object) -> float:
    if not 0 < (seconds := _number(value)) < math.inf:
        raise ValueError("a number of seconds above 0")
    return seconds


def parse_whole_number(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()):
        raise ValueError("a whole number, 0 or more")
    return int(str(value))


def parse_profile_interval(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()) or 0 < int(str(value)) < MIN_EVERY:
        raise ValueError(f"a number of steps, {MIN_EVERY} or more, or 0 for never")
    return int(str(value))


def parse_flops(value: object) -> float:
    if not 0 < (flops := _number(value)) < math.inf:
        raise ValueError("a number above 0, such as 4.2e10")
    return flops


def parse_folder(value: object) -> str:
    if "://" in (text := parse_text(value)):
        raise ValueError("a folder on a file system")
    return str(expand_home(text).absolute())


def expand_home(path: str) -> Path:
    """Expand a leading `~` as a shell does, which leaves that of an unknown user as it is. Pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def parse_flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return word in ("1", "true", "yes", "on")


def parse_log_level(value: object) -> str:
    word = str(value).strip().lower()
    if (level := _LOG_LEVEL_ALIASES.get(word, word)) not in LOG_LEVELS:
        raise ValueError("one of " + ", ".join(LOG_LEVELS))
    return level


def parse_webhook_service(value: object) -> str:
    if (name := str(value).strip().lower()) not in WEBHOOK_SERVICES:
        raise ValueError("one of " + ", ".join(WEBHOOK_SERVICES))
    return name


def _items(value: object) -> list[str]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)
    return re.findall(r"[^,;\s]+", text)


def parse_trackers(value: object) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(item.lower() for item in _items(value)))
    if not set(names) <= set(TRACKERS):
        raise ValueError("wandb, mlflow, or both separated by a comma")
    return names


def parse_gpus(value: object) -> tuple[str, ...]:
    items = _items(value)
    if not all(re.fullmatch(r"(?i)[0-9]{1,4}|(GPU-|MIG-)?[0-9a-f]{8}[0-9a-f-]+", item) for item in items):
        raise ValueError("NVML indices or UUIDs separated by commas")
    return tuple(items)


def parse_kinds(value: object) -> tuple[Kind, ...]:
    try:
        return tuple(Kind(item.lower()) for item in _items(value))
    except ValueError:
        raise ValueError("kinds of finding from " + ", ".join(kind.value for kind in Kind)) from None


def parse_patterns(value: object) -> tuple[str, ...]:
    if not all(isinstance(item, str) for item in (value if isinstance(value, list | tuple | set) else [value])):
        raise ValueError("names of parameters separated by commas, such as head.*,*.gate.weight")
    return tuple(map(parse_name, _items(value)))


def parse_layout(value: object) -> tuple[tuple[str, int], ...]:
    text = ",".join(f"{name}={size}" for name, size in value.items()) if isinstance(value, Mapping) else str(value)
    matches = [
        re.fullmatch(r"(dp|tp|cp|pp)=([1-9][0-9]{0,5})", item) for item in _items(re.sub(r"\s*=\s*", "=", text.lower()))
    ]
    layout = tuple((match[1], int(match[2])) for match in matches if match)
    if not layout or len(dict(layout)) != len(matches):
        raise ValueError("sizes of dp, tp, cp and pp, outermost first, such as pp=2,dp=4,tp=8")
    return layout
