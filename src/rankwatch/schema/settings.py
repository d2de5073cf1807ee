"""Every setting, declared once: its name, default, meaning and parser."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import field, fields
from pathlib import Path
from typing import Any

from rankwatch.base.errors import SettingError
from rankwatch.base.records import Record
from rankwatch.base.redaction import HIDDEN
from rankwatch.schema.finding import Kind
from rankwatch.schema.profile import MIN_EVERY
from rankwatch.schema.tags import Tags, parse_tags

PREFIX = "RANKWATCH_"
AUTO = PREFIX + "AUTO"  # Not in `Settings`, since it is read as Python starts and has no keyword.
MAX_NAME_LENGTH = 200  # A name becomes a label and, with a suffix, a file name of at most 255 bytes.
MIN_TOKEN_LENGTH = 8  # A shorter one is too easy to guess.
MAX_URL_LENGTH = 2000  # What nearly every server and proxy accepts.
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
TRACKERS = ("wandb", "mlflow")
WEBHOOK_SERVICES = ("slack", "discord", "teams", "generic")
# The numbers are the values of `logging.DEBUG` and the rest, which a script may pass to `init()`.
_LOG_LEVEL_ALIASES = {"warn": "warning", **dict(zip(("10", "20", "30", "40", "50"), LOG_LEVELS, strict=True))}
# What Kubernetes injects into every pod for a Service whose name is, or starts with, "rankwatch".
_KUBERNETES = re.compile(r"RANKWATCH_(\w+_)?(PORT(_\d+_\w+)?|SERVICE_(HOST|PORT\w*))")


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


def _text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("some text")
    if re.search("[\0\ud800-\udfff]", str(value)):
        raise ValueError("valid UTF-8 text with no NUL")
    return str(value).strip()


def _name(value: object) -> str:
    if len(name := _text(value)) > MAX_NAME_LENGTH:
        raise ValueError(f"at most {MAX_NAME_LENGTH} characters")
    return name


def _token(value: object) -> str:
    if not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},{MAX_NAME_LENGTH}}}", token := _text(value)):
        raise ValueError(f"{MIN_TOKEN_LENGTH} to {MAX_NAME_LENGTH} ASCII characters with no space")
    return token


def _url(value: object) -> str:
    host = r"(\[[0-9a-f:.]+\]|[\w-]+(\.[\w-]+)*\.?)"
    match = re.fullmatch(rf"(?ai)https?://([\w%:.~!$&*+=-]+@)?{host}(:(\d{{1,5}}))?([/?][!-~]*)?", url := _text(value))
    if not match or int(match[5] or 0) > 65535 or len(url) > MAX_URL_LENGTH:
        raise ValueError(f"an http:// or https:// URL of at most {MAX_URL_LENGTH} ASCII characters with no space")
    return url


def _address(value: object) -> Address:
    pattern = r"(?:http://)?(?:(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*)):)?(\d{1,5})/?"
    match = re.fullmatch(pattern, str(value).strip(), re.ASCII)
    if not match or int(match[3]) > 65535:
        raise ValueError("HOST:PORT, such as 0.0.0.0:29590")
    return Address(match[1] or match[2] or ("0.0.0.0" if match[2] == "" else "127.0.0.1"), int(match[3]))


def _seconds(value: object) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError("a number of seconds, 0 or more")
    return seconds


def _positive_seconds(value: object) -> float:
    if (seconds := _seconds(value)) == 0:
        raise ValueError("a number of seconds above 0")
    return seconds


def _whole_number(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()):
        raise ValueError("a whole number, 0 or more")
    return int(str(value))


def _every(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()) or 0 < int(str(value)) < MIN_EVERY:
        raise ValueError(f"a number of steps, {MIN_EVERY} or more, or 0 for never")
    return int(str(value))


def _flops(value: object) -> float:
    try:
        return _positive_seconds(value)
    except ValueError:
        raise ValueError("a number above 0, such as 4.2e10") from None


def _folder(value: object) -> str:
    if "://" in (text := _text(value)):
        raise ValueError("a folder on a file system")
    return str(expand_home(text).absolute())


def expand_home(path: str) -> Path:
    """Expand a leading `~` as a shell does, which leaves that of an unknown user as it is. Pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return word in ("1", "true", "yes", "on")


def _log_level(value: object) -> str:
    word = str(value).strip().lower()
    if (level := _LOG_LEVEL_ALIASES.get(word, word)) not in LOG_LEVELS:
        raise ValueError("one of " + ", ".join(LOG_LEVELS))
    return level


def _service(value: object) -> str:
    if (name := str(value).strip().lower()) not in WEBHOOK_SERVICES:
        raise ValueError("one of " + ", ".join(WEBHOOK_SERVICES))
    return name


def _items(value: object) -> list[str]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)
    return re.findall(r"[^,;\s]+", text)


def _trackers(value: object) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(item.lower() for item in _items(value)))
    if not set(names) <= set(TRACKERS):
        raise ValueError("wandb, mlflow, or both separated by a comma")
    return names


def _gpus(value: object) -> tuple[str, ...]:
    items = _items(value)
    if not all(re.fullmatch(r"(?i)[0-9]{1,4}|(GPU-|MIG-)?[0-9a-f]{8}[0-9a-f-]+", item) for item in items):
        raise ValueError("NVML indices or UUIDs separated by commas")
    return tuple(items)


def _kinds(value: object) -> tuple[Kind, ...]:
    try:
        return tuple(Kind(item.lower()) for item in _items(value))
    except ValueError:
        raise ValueError("kinds of finding from " + ", ".join(kind.value for kind in Kind)) from None


def _patterns(value: object) -> tuple[str, ...]:
    if not all(isinstance(item, str) for item in (value if isinstance(value, list | tuple | set) else [value])):
        raise ValueError("names of parameters separated by commas, such as head.*,*.gate.weight")
    return tuple(map(_name, _items(value)))


def _layout(value: object) -> tuple[tuple[str, int], ...]:
    text = ",".join(f"{name}={size}" for name, size in value.items()) if isinstance(value, Mapping) else str(value)
    matches = [
        re.fullmatch(r"(dp|tp|cp|pp)=([1-9][0-9]{0,5})", item) for item in _items(re.sub(r"\s*=\s*", "=", text.lower()))
    ]
    layout = tuple((match[1], int(match[2])) for match in matches if match)
    if not layout or len(dict(layout)) != len(matches):
        raise ValueError("sizes of dp, tp, cp and pp, outermost first, such as pp=2,dp=4,tp=8")
    return layout


def _about(parse: Callable[[object], object], default: str, meaning: str) -> dict[str, Any]:
    """A setting's metadata. `default` and `meaning` are its row in the docs.

    `parse` raises a ValueError whose message completes the sentence "RANKWATCH_X must be …".
    """
    return {"parse": parse, "default": default, "meaning": meaning}


class Settings(Record, kw_only=True):
    listen: Address = field(
        default=Address("127.0.0.1", 29590),
        metadata=_about(
            _address, "`127.0.0.1:29590`", "Serves the metrics and the page. If taken, the next free port is used."
        ),
    )
    listen_agents: Address | None = field(
        default=None,
        metadata=_about(
            _address, "a free port", "Where agents report. By default on all interfaces, or loopback on one node."
        ),
    )
    dir: str = field(
        default="rankwatch-runs",
        metadata=_about(_text, "`./rankwatch-runs`", "The folder in which run folders are created."),
    )
    run: str | None = field(
        default=None,
        metadata=_about(_name, "the scheduler's job id, else script and time", "The run's name, and the `run` label."),
    )
    node: str | None = field(
        default=None, metadata=_about(_name, "the host name", "This node's name, and the `node` label.")
    )
    tags: Tags = field(
        default=(),
        metadata=_about(parse_tags, "none", "[Tags](../guides/history.md#tags), such as `team=speech,model=7b`."),
    )
    linger: float = field(
        default=30.0,
        metadata=_about(
            _seconds, "30", "Seconds that `/metrics` stays up after the job, if it was scraped or is in file discovery."
        ),
    )
    hang_after: float | None = field(
        default=None,
        metadata=_about(_positive_seconds, "learned", "The hang timeout: seconds without a step before a `hang`."),
    )
    abort_after: float | None = field(
        default=None,
        metadata=_about(_seconds, "never", "Seconds that a `hang` may stay open. Then every rank is killed."),
    )
    gpus: tuple[str, ...] = field(
        default=(),
        metadata=_about(_gpus, "learned", "Each local rank's GPU, as NVML indices or UUIDs separated by commas."),
    )
    layout: tuple[tuple[str, int], ...] = field(
        default=(),
        metadata=_about(_layout, "learned", "The ranks' layout, outermost first, such as `pp=2,dp=4,tp=8`."),
    )
    exempt_weights: tuple[str, ...] = field(
        default=(),
        metadata=_about(_patterns, "none", "Parameters that may differ between ranks, such as `head.*,*.gate.weight`."),
    )
    hub: Address | None = field(
        default=None,
        metadata=_about(
            _address, "through the job's store", "The address of a `rankwatch hub` to use. Needs the token."
        ),
    )
    token: str | None = field(
        default=None,
        repr=False,
        metadata=_about(_token, "random", "The job's secret. One that you set is never put in the job's store."),
    )
    profile_every: int = field(
        default=0,
        metadata=_about(
            _every, "never", "[Profile](../guides/profiling.md) a few steps by layer, once in this many steps."
        ),
    )
    tensorboard: str | None = field(
        default=None,
        metadata=_about(_folder, "none", "A folder for [TensorBoard's](../guides/tensorboard.md) event files."),
    )
    trackers: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            _trackers, "none", "`wandb`, `mlflow` or both: write to [the script's own run](../guides/trackers.md)."
        ),
    )
    flops_per_sample: float | None = field(
        default=None,
        metadata=_about(_flops, "none", "Forward and backward FLOPs per sample, for [MFU](throughput.md#mfu)."),
    )
    flops_per_token: float | None = field(
        default=None,
        metadata=_about(_flops, "none", "Forward and backward FLOPs per token. Used if tokens are counted."),
    )
    peak_flops: float | None = field(
        default=None, metadata=_about(_flops, "the card's, in dense bf16", "One GPU's peak FLOPs in a second, for MFU.")
    )
    discovery_dir: str | None = field(
        default=None,
        metadata=_about(_text, "none", "A folder where the hub lists its address for Prometheus's file discovery."),
    )
    webhook: str | None = field(
        default=None,
        repr=False,
        metadata=_about(
            _url, "none", "A URL that gets [findings as they open and resolve](../guides/webhook.md). A secret."
        ),
    )
    webhook_service: str | None = field(
        default=None,
        metadata=_about(_service, "from the URL", "The webhook's form: `slack`, `discord`, `teams` or `generic`."),
    )
    series_ranks: int = field(
        default=1024,
        metadata=_about(
            _whole_number,
            "1024",
            "Above this many ranks, metrics are [per node](metrics.md#large-jobs).",
        ),
    )
    ignore: tuple[Kind, ...] = field(
        default=(), metadata=_about(_kinds, "none", "Kinds of finding to leave out, separated by commas.")
    )
    log_level: str = field(
        default="info",
        metadata=_about(
            _log_level, "`info`", "For the logs in the run folder: `debug`, `info`, `warning`, `error` or `critical`."
        ),
    )
    disable: bool = field(default=False, metadata=_about(_flag, "false", "If true, `init()` does nothing."))

    def secrets(self) -> list[str]:
        """The values that must never be shown: those of the settings that are declared with `repr=False`."""
        return [value for setting in fields(self) if not setting.repr and (value := getattr(self, setting.name))]

    def describe(self) -> str:
        """The settings that differ from their defaults, for a log. A secret shows only that it is set."""
        changed = [setting for setting in fields(self) if getattr(self, setting.name) != setting.default]
        values = {each.name: getattr(self, each.name) if each.repr else HIDDEN for each in changed}
        values |= {"tags": "/".join(name for name, _ in self.tags)} if self.tags else {}  # A value may be a secret.
        shown = [f"{name}={value}" for name, value in values.items()]
        return ", ".join(shown) or "all defaults"


def _suggestion(name: str, known: list[str]) -> str:
    import difflib

    return difflib.get_close_matches(name, known, n=1, cutoff=0)[0]


def read_settings(keywords: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    """Combine `init()`'s keywords with environment variables, which take precedence. An empty variable is unset."""
    parsers = {setting.name: setting.metadata["parse"] for setting in fields(Settings)}
    for name in keywords.keys() - parsers.keys():
        raise SettingError(f"rankwatch.init() has no setting {name!r}. Did you mean {_suggestion(name, [*parsers])!r}?")
    values = {}
    for name, parse in parsers.items():
        variable = PREFIX + name.upper()
        given = {f"rankwatch.init({name}=...)": keywords.get(name), variable: environ.get(variable, "").strip() or None}
        for source, value in given.items():
            try:
                if value is not None:
                    values[name] = parse(value)
            except ValueError as expected:
                shown = "" if name in ("token", "webhook", "tags") else f", not {value!r}"
                raise SettingError(f"{source} must be {expected}{shown}") from None
    if "hub" in values and "token" not in values:
        raise SettingError("RANKWATCH_HUB needs RANKWATCH_TOKEN, the same on every node")
    return Settings(**values)


def is_auto(environ: Mapping[str, str]) -> bool:
    """Whether `RANKWATCH_AUTO` is on."""
    try:
        return _flag(environ.get(AUTO, "").strip() or False)
    except ValueError as expected:
        raise SettingError(f"{AUTO} must be {expected}, not {environ[AUTO]!r}") from None


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """A warning for each `RANKWATCH_*` variable that is not a setting, with the nearest name."""
    known = [AUTO.removeprefix(PREFIX), *(setting.name.upper() for setting in fields(Settings))]
    names = [
        name.removeprefix(PREFIX) for name in environ if name.startswith(PREFIX) and not _KUBERNETES.fullmatch(name)
    ]
    return [
        f"{PREFIX}{name} is not a setting. The nearest is {PREFIX}{_suggestion(name.upper(), known)}."
        for name in sorted(names)
        if name not in known
    ]
