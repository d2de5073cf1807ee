"""Every setting, declared once: its name, default, meaning and parser."""

import re
from collections.abc import Callable, Mapping
from dataclasses import field, fields
from typing import Any

from rankwatch.base.errors import SettingError
from rankwatch.base.records import Record
from rankwatch.base.redaction import HIDDEN
from rankwatch.schema.finding import Kind
from rankwatch.schema.setting_parsers import (
    MAX_NAME_LENGTH,
    Address,
    expand_home,
    parse_address,
    parse_flag,
    parse_flops,
    parse_folder,
    parse_gpus,
    parse_kinds,
    parse_layout,
    parse_log_level,
    parse_name,
    parse_patterns,
    parse_positive_seconds,
    parse_profile_interval,
    parse_seconds,
    parse_text,
    parse_token,
    parse_trackers,
    parse_url,
    parse_webhook_service,
    parse_whole_number,
)
from rankwatch.schema.tags import Tags, parse_tags

__all__ = [
    "AUTO",
    "MAX_NAME_LENGTH",
    "PREFIX",
    "Address",
    "Settings",
    "expand_home",
    "is_auto",
    "read_settings",
    "unknown_variables",
]

PREFIX = "RANKWATCH_"
AUTO = PREFIX + "AUTO"  # Not in `Settings`, since it is read as Python starts and has no keyword.
# What Kubernetes injects into every pod for a Service whose name is, or starts with, "rankwatch".
_KUBERNETES = re.compile(r"RANKWATCH_(\w+_)?(PORT(_\d+_\w+)?|SERVICE_(HOST|PORT\w*))")


def _about(parse: Callable[[object], object], default: str, meaning: str) -> dict[str, Any]:
    """A setting's metadata. `default` and `meaning` are its row in the docs."""
    return {"parse": parse, "default": default, "meaning": meaning}


class Settings(Record, kw_only=True):
    listen: Address = field(
        default=Address("127.0.0.1", 29590),
        metadata=_about(
            parse_address, "`127.0.0.1:29590`", "Serves the metrics and the page. If taken, the next free port is used."
        ),
    )
    listen_agents: Address | None = field(
        default=None,
        metadata=_about(
            parse_address,
            "a free port",
            "Where agents report. By default on all interfaces, or on loopback for one node that isn't elastic.",
        ),
    )
    dir: str = field(
        default="rankwatch-runs",
        metadata=_about(parse_text, "`./rankwatch-runs`", "The folder in which run folders are created."),
    )
    run: str | None = field(
        default=None,
        metadata=_about(
            parse_name, "the scheduler's job id, else script and time", "The run's name, and the `run` label."
        ),
    )
    node: str | None = field(
        default=None, metadata=_about(parse_name, "the host name", "This node's name, and the `node` label.")
    )
    tags: Tags = field(
        default=(),
        metadata=_about(parse_tags, "none", "[Tags](../guides/history.md#tags), such as `team=speech,model=7b`."),
    )
    linger: float = field(
        default=30.0,
        metadata=_about(
            parse_seconds,
            "30",
            "Seconds that `/metrics` stays up after the job, if it was scraped or is in file discovery.",
        ),
    )
    hang_after: float | None = field(
        default=None,
        metadata=_about(parse_positive_seconds, "learned", "The hang timeout: seconds without a step before a `hang`."),
    )
    abort_after: float | None = field(
        default=None,
        metadata=_about(parse_seconds, "never", "Seconds that a `hang` may stay open. Then every rank is killed."),
    )
    gpus: tuple[str, ...] = field(
        default=(),
        metadata=_about(parse_gpus, "learned", "Each local rank's GPU, as NVML indices or UUIDs separated by commas."),
    )
    layout: tuple[tuple[str, int], ...] = field(
        default=(),
        metadata=_about(parse_layout, "learned", "The ranks' layout, outermost first, such as `pp=2,dp=4,tp=8`."),
    )
    exempt_weights: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            parse_patterns, "none", "Parameters that may differ between ranks, such as `head.*,*.gate.weight`."
        ),
    )
    hub: Address | None = field(
        default=None,
        metadata=_about(
            parse_address, "through the job's store", "The address of a `rankwatch hub` to use. Needs the token."
        ),
    )
    token: str | None = field(
        default=None,
        repr=False,
        metadata=_about(parse_token, "random", "The job's secret. One that you set is never put in the job's store."),
    )
    profile_every: int = field(
        default=0,
        metadata=_about(
            parse_profile_interval,
            "never",
            "[Profile](../guides/profiling.md) a few steps by layer, once in this many steps.",
        ),
    )
    tensorboard: str | None = field(
        default=None,
        metadata=_about(parse_folder, "none", "A folder for [TensorBoard's](../guides/tensorboard.md) event files."),
    )
    trackers: tuple[str, ...] = field(
        default=(),
        metadata=_about(
            parse_trackers, "none", "`wandb`, `mlflow` or both: write to [the script's own run](../guides/trackers.md)."
        ),
    )
    flops_per_sample: float | None = field(
        default=None,
        metadata=_about(parse_flops, "none", "Forward and backward FLOPs per sample, for [MFU](throughput.md#mfu)."),
    )
    flops_per_token: float | None = field(
        default=None,
        metadata=_about(parse_flops, "none", "Forward and backward FLOPs per token. Used if tokens are counted."),
    )
    peak_flops: float | None = field(
        default=None,
        metadata=_about(parse_flops, "the card's, in dense bf16", "One GPU's peak FLOPs in a second, for MFU."),
    )
    discovery_dir: str | None = field(
        default=None,
        metadata=_about(
            parse_folder, "none", "A folder where the hub lists its address for Prometheus's file discovery."
        ),
    )
    webhook: str | None = field(
        default=None,
        repr=False,
        metadata=_about(
            parse_url, "none", "A URL that gets [findings as they open and resolve](../guides/webhook.md). A secret."
        ),
    )
    webhook_service: str | None = field(
        default=None,
        metadata=_about(
            parse_webhook_service, "from the URL", "The webhook's form: `slack`, `discord`, `teams` or `generic`."
        ),
    )
    series_ranks: int = field(
        default=1024,
        metadata=_about(
            parse_whole_number,
            "1024",
            "Above this many ranks, metrics are [per node](metrics.md#large-jobs).",
        ),
    )
    ignore: tuple[Kind, ...] = field(
        default=(), metadata=_about(parse_kinds, "none", "Kinds of finding to leave out, separated by commas.")
    )
    log_level: str = field(
        default="info",
        metadata=_about(
            parse_log_level,
            "`info`",
            "For the logs in the run folder: `debug`, `info`, `warning`, `error` or `critical`.",
        ),
    )
    disable: bool = field(default=False, metadata=_about(parse_flag, "false", "If true, `init()` does nothing."))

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
        return parse_flag(environ.get(AUTO, "").strip() or False)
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
