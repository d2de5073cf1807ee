"""Removes secrets from a command line or a tag, before it is saved where other people can read it.

A secret is recognised by its name, as in `--api-key VALUE`, by its form, as in `hf_...`, or because an environment
variable with such a name holds it.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

HIDDEN = "<secret>"
MIN_SECRET_LENGTH = 6  # A variable with a shorter value is a switch, such as USE_AUTH=true.
MAX_WORD_CHARACTERS = 2000  # A longer argument is left out whole, which bounds the time that the patterns take.
MAX_COMMAND_CHARACTERS = 8000  # Megatron's longest command lines are about half of this.

# The patterns are compiled on first use, since only one process on a node needs them.
_SECRET_NAME = (
    r"(secrets?|password|passwd|passphrase|credentials?|apikey|authorization|bearer|webhook)(_|$)"
    r"|(token|(^|_)(key|keys|pass|pwd|pw|auth|pat|dsn|cookie|sig|signature|sas))(_id|_value|_?\d+)?$"
    r"|(api|access|private|account|secret)key$|connection_string$"
    r"|(^|_)(api|access|private|auth|hf|hub)_(key|token)_(?!file$|path$)"  # As in HF_TOKEN_WRITE.
)
# These end like a secret's name, but are about a tokenizer or a dataset.
_HARMLESS_NAME = r"(^|_)((pad|eos|bos|unk|sep|cls|mask|per|stop)_token(_id)?|(text|label|input|sort|json)_keys?)$"
_KNOWN_FORMS = (
    r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{16,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}"
    r"|xox[a-z]-[\w-]{10,}|(AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|wandb_v\d_\w{20,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)"
    r"|(?<=://)[^/\s]+(?=@)"  # A URL's user and password.
    r"|(?<=[Bb]earer )[^\s'\"]+|(?<=Basic )[^\s'\"]+"
    r"|(?<=hooks\.slack\.com/)[^\s'\"]+|(?<=/api/webhooks/)[^\s'\"]+|(?<=webhook\.office\.com/)[^\s'\"]+"
)
# A name inside an argument: `name=`, `"name": `, or `--name ` in a command for a shell.
_INNER_NAME = r"(?<![\w.-])(--[\w.-]+ +(?!-)|[\w.-]+[\"']? *[=:] *)"
_INNER_VALUE = r"\"[^\"]*\"|'[^']*'|[^\s\"']+"


def is_secret_name(name: str) -> bool:
    """Whether a flag, a key or a variable with this name is likely to hold a secret."""
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower().strip("_")
    return bool(re.search(_SECRET_NAME, words)) and not re.search(_HARMLESS_NAME, words)


def secrets_of(environ: Mapping[str, str]) -> list[str]:
    """The values of the variables that hold secrets. The shell's PWD is a folder."""
    named = (value for name, value in environ.items() if name != "PWD" and is_secret_name(name))
    return [value for value in named if len(value) >= MIN_SECRET_LENGTH]


def without_secrets(text: str, known: Iterable[str] = ()) -> str:
    """One argument or value, with each secret in it replaced."""
    if len(text) > MAX_WORD_CHARACTERS:
        return f"<{len(text):,} characters>"
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    text = re.sub(_KNOWN_FORMS, HIDDEN, text)
    if (whole := re.match(r"([\w.+-]+)=.", text, re.DOTALL)) and is_secret_name(whole[1]):
        return f"{whole[1]}={HIDDEN}"
    for name in reversed(list(re.finditer(_INNER_NAME, text))):
        if is_secret_name(name[0]) and (value := re.match(_INNER_VALUE, text[name.end() :])):
            text = text[: name.end()] + HIDDEN + text[name.end() + value.end() :]
    return text


def safe_command(words: Sequence[str], known: Iterable[str] = ()) -> str:
    """A command line as a shell would take it, without its secrets."""
    known, shown, length = list(known), [], 0
    for before, word in zip(["", *words], words, strict=False):
        if length > MAX_COMMAND_CHARACTERS:
            shown.append("...")
            break
        # Hydra and yacs take a setting as two arguments with no dash, as in `WANDB.KEY VALUE`.
        is_name = bool(re.fullmatch(r"--?[\w.-]+|\w+(\.\w+)+|[A-Z_]+", before)) and is_secret_name(before)
        word = HIDDEN if is_name and not word.startswith("--") else without_secrets(word, known)
        plain = word.replace(HIDDEN, "x")
        shown.append(word if shlex.quote(plain) == plain else shlex.quote(word))
        length += len(word) + 1
    return " ".join(shown)
