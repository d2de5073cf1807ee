"""The tags of a run, from RANKWATCH_TAGS, and the Prometheus labels that they become."""

import re
from collections.abc import Mapping

MAX_TAGS = 16  # Each is a label. Hosted Prometheus services refuse a series with over 30 labels.
MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 64, 200
# Labels that rankwatch, Prometheus or a Kubernetes scrape already sets.
_TAKEN = frozenset(("run", "user", "tag", "node", "rank", "job", "instance", "le", "quantile", "namespace", "pod"))

Tags = tuple[tuple[str, str], ...]


def parse_tags(value: object) -> Tags:
    """Read `team=speech,model=7b`, or a dict. A ValueError's message completes "RANKWATCH_TAGS must be …"."""
    if isinstance(value, Mapping):
        pairs = [(str(name), str(text)) for name, text in value.items()]
    else:
        items = map(str, value) if isinstance(value, list | tuple) else re.split(r"[,\n]", str(value))
        pairs = [item.partition("=")[::2] for item in items if item.strip()]
    tags = tuple((name.strip(), text.strip()) for name, text in pairs)
    if len(tags) > MAX_TAGS:
        raise ValueError(f"at most {MAX_TAGS} tags")
    for number, (name, text) in enumerate(tags, 1):  # No error quotes a tag, since it may be a secret.
        if not text or not re.fullmatch(rf"[A-Za-z0-9_][A-Za-z0-9_./-]{{,{MAX_NAME_LENGTH - 1}}}", name):
            raise ValueError(
                f"NAME=VALUE pairs separated by commas, such as team=speech,model=7b. A name has up to "
                f"{MAX_NAME_LENGTH} ASCII letters, digits and _./-. Check tag number {number}"
            )
        if len(text) > MAX_VALUE_LENGTH or re.search("[\0\ud800-\udfff]", text):
            raise ValueError(f"tags whose values are UTF-8 text of at most {MAX_VALUE_LENGTH} characters. Check {name}")
        if label_of(name) in (label_of(other) for other, _ in tags[: number - 1]):
            raise ValueError(f"tags with different names, and {name} is there twice")
    return tags


def label_of(name: str) -> str:
    """The label for a tag. A name that is taken, or that can't start a label, gets the prefix `tag_`."""
    label = re.sub(r"[^a-z0-9_]", "_", name.lower())
    return label if label[0].isalpha() and label not in _TAKEN else f"tag_{label}"
