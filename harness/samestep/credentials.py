"""Keeping secrets out of all that samestep shows or stores.

`hide` masks a secret that is known by its form, by the name that stands before it, or because `learn` has seen it.
The credentials in URLs are the only ones that samestep passes on itself, so only `hide_in_urls` can be undone.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

Value = TypeVar("Value")

#: Holds URLs with their credentials, for a samestep that is given the masked ones, as a Slurm job is.
VARIABLE = "SAMESTEP_CREDENTIALS"

_MASK = re.compile(r"\*\*\*\d*")
#: How JSON writes a letter beyond ASCII. Any other backslash ends a URL.
_ESCAPE = r"\\u[0-9a-f]{4}"
_PATTERNS = (
    re.compile(
        rf"""(?P<before>://)(?P<secret>
            # Only in HTTP is a name alone a secret, unlike ssh://git@.
            (?:(?<=http://)|(?<=https://))(?:[^\s/"<>\\]|{_ESCAPE}){{1,4096}}
            |(?:[^\s/"<>\\:@]|{_ESCAPE}){{0,256}}:(?:[^\s/"<>\\]|{_ESCAPE}){{1,4096}}
            # A password may have a slash, but a port and a path are none.
            |(?:[^\s/"<>\\:@\[]|{_ESCAPE}){{1,256}}:(?!\d*/)(?:[^\s"<>\\@]|{_ESCAPE}){{1,4096}}
            |\*\*\*\d*
        )(?P<after>@[\w.-]*)""",
        re.VERBOSE | re.IGNORECASE,
    ),
    # A URL that was taken for a path has lost a slash.
    re.compile(
        rf"""(?P<before>https?:/)(?P<secret>(?:[^\s/"<>\\]|{_ESCAPE}){{1,4096}})(?P<after>@[\w.-]*)""", re.IGNORECASE
    ),
    re.compile(
        r"(?P<before>[?&][\w-]{0,40}(?:token|signature|sig|password|secret|key|credential)=)"
        rf"""(?P<secret>(?:[^\s&#"'<>\\]|{_ESCAPE})+)(?P<after>)""",
        re.IGNORECASE,
    ),
)
#: The original of each masked part of a URL. The part includes the host, so that no other host is sent the secret.
_originals: dict[str, str] = {}

_HIDDEN = "***"
#: The tokens that their issuers mark: Hugging Face, OpenAI and Anthropic, GitHub, GitLab, AWS, Google, Slack, wandb,
#: any JSON Web Token, a bearer token in a header, and a private key.
_FORMS = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|xox[a-z]-[\w-]{10,}|wandb_v1_\w{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}"
    r"|(?<=Bearer )[\w.~+/=-]{12,}|(?<=hooks.slack.com/)[\w/]+)"
    r"|(?<=PRIVATE KEY-----)(?:[A-Za-z0-9+/=\s]|\\n){40,}"
)
#: A value after its name, as in `NAME=value`, `--name value`, `"name": "value"` and a line of YAML.
_NAMED = re.compile(
    r"""(?<![\w./-])(?P<before>(?P<option>--[\w.-]{1,80})[ ](?!-)|^[ ]{0,40}(?P<key>[\w-]{1,80}):[ ](?=\S+$)"""
    r"""|(?P<name>[\w.-]{1,80})(?:=(?!=)|["']:[ ]?(?=["'])))"""
    r"""(?P<value>"[^"\n]{1,4096}"|'[^'\n]{1,4096}'|[^\s"',;&()\[\]{}<>\\`]+(?![^\s"',;&)\]}<>\\`]))""",
    re.MULTILINE,
)
_SECRET_NAME = re.compile(
    r"token|.*(password|passwd)|(.*_)?(secret|passphrase|credentials?|apikey|authorization|connection_string|dsn"
    r"|webhook(_url)?|(api|access|account|client|license|private|secret|subscription|wandb)_key(_id)?"
    r"|(access|api|auth|bearer|gh|github|gitlab|hf|hub|refresh|session)_token)"
)
#: `--text_key` and `--eos_token` are named like credentials too, so under these names a value must look random.
_DOUBTFUL_NAME = re.compile(r"(.*_)?(token|key|auth|pass|pwd|pat)")
_RANDOM = re.compile(r"(?=.*[A-Za-z])(?=.*\d|.*[a-z].*[A-Z]|.*[A-Z]{2}.*[a-z])[\w+/=.:-]{12,}")
#: Such a value says where a secret is, or whether there is one.
_NO_SECRET = re.compile(r"(?i)true|false|none|null|yes|no|on|off|[01]?|\*\*\*\d*|\$\{?\w+\}?")
#: A shorter secret is masked only after its name, or it would turn up in any text.
_SHORTEST_LEARNT = 8
#: Programs read these fields of a record, and they hold only samestep's own words.
_VOCABULARY = ("status", "check", "stage", "side", "verdict", "cause", "devices")
_learnt: dict[str, None] = {}


def is_secret(name: str, value: str) -> bool:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()
    is_named_so = _SECRET_NAME.fullmatch(words) or (_DOUBTFUL_NAME.fullmatch(words) and _RANDOM.fullmatch(value[:200]))
    return bool(is_named_so) and not _NO_SECRET.fullmatch(value) and name not in ("PWD", "OLDPWD")


def secrets_in(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Return the values of the options and variables that are named like secrets. A word may be a whole script."""
    pairs = [*variables.items(), *(pair for pair in itertools.pairwise(words) if _is_option_with_value(*pair))]
    pairs += [(name, value) for name, _, value in (word.partition("=") for word in words) if " " not in name + value]
    pairs += [_name_and_value(found) for text in (*words, *variables.values()) for found in _NAMED.finditer(text)]
    values = (value for name, value in pairs if is_secret(name, value) and not os.path.exists(value))  # noqa: PTH110
    # A password that is also its user's name, say, would mask the paths that a result gives.
    paths = f"{__file__} {os.path.expanduser('~')} {os.environ.get('SAMESTEP_CACHE')}"  # noqa: PTH111
    lines = (line for value in values for line in value.strip().splitlines())
    return [line for line in lines if len(line) >= _SHORTEST_LEARNT and line not in paths]


def learn(secrets: Iterable[str]) -> None:
    """Mask these texts from now on, wherever they stand."""
    for secret in secrets:
        _learnt.update(dict.fromkeys((secret, json.dumps(secret)[1:-1])))


def hide(text: str) -> str:
    text = hide_in_urls(text)
    for secret in sorted(_learnt.copy(), key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return _NAMED.sub(_without_value, _FORMS.sub(_HIDDEN, text))


def hide_within(value: Value) -> Value:
    """Return a copy of a record, a mapping or a list with each text masked. Masking its JSON could break that."""
    return cast(Value, _hidden_within("", value))


def _hidden_within(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return value if name in _VOCABULARY else _HIDDEN if is_secret(name, value) else hide(value)
    if isinstance(value, dict):
        return {key: _hidden_within(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        pairs = itertools.pairwise(["", *value])
        return type(value)(_hidden_within(one if _is_option_with_value(one, item) else "", item) for one, item in pairs)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_hidden_within("", vars(value)))
    return value


def _is_option_with_value(word: object, following: object) -> bool:
    return isinstance(word, str) and word.startswith("-") and "=" not in word and not str(following).startswith("--")


def _name_and_value(found: re.Match[str]) -> tuple[str, str]:
    return found["option"] or found["key"] or found["name"], found["value"].strip("\"'")


def _without_value(found: re.Match[str]) -> str:
    name, value = _name_and_value(found)
    if is_secret(name, value):
        return found["before"] + found["value"].replace(value, _HIDDEN)
    return found["before"] + _NAMED.sub(_without_value, found["value"]) if len(value) < 1000 else found[0]


def hide_in_urls(text: str) -> str:
    for pattern in _PATTERNS:
        text = pattern.sub(_masked, text)
    return text


def reveal(text: str) -> str:
    """Undo `hide_in_urls`. A mask from another process, as in a line that reruns a case, is dropped."""
    for pattern in _PATTERNS:
        text = pattern.sub(_unmasked, text)
    return text


def hide_in_files(files: Iterable[Path], mask: Callable[[str], str] = hide_in_urls) -> None:
    for file in files:
        with contextlib.suppress(OSError):  # the folder is being removed, or the disk is full
            text = file.read_bytes().decode(errors="surrogateescape")
            if (hidden := mask(text)) != text:
                file.unlink()  # it may be a hard link into uv's cache
                file.write_bytes(hidden.encode(errors="surrogateescape"))


def remove_if_secret(files: Iterable[Path]) -> None:
    """Remove each file that holds a secret. This is for binary files, which a mask would corrupt."""
    for file in files:
        with contextlib.suppress(OSError):
            if hide(text := file.read_bytes().decode(errors="surrogateescape")) != text:
                file.unlink()


def for_children() -> dict[str, str]:
    """The environment in which another samestep can reveal what this one hid."""
    return {VARIABLE: " ".join(_originals.values())} if _originals else {}


def _masked(found: re.Match[str]) -> str:
    if _MASK.fullmatch(found["secret"]):
        return found[0]
    masks = (f"{found['before']}***{number or ''}{found['after']}" for number in itertools.count())
    return next(mask for mask in masks if _originals.setdefault(mask, found[0]) == found[0])


def _unmasked(found: re.Match[str]) -> str:
    if not _MASK.fullmatch(found["secret"]):
        return found[0]
    return _originals.get(found[0], found["before"] + found["after"].removeprefix("@"))


hide_in_urls(os.environ.get(VARIABLE, ""))
learn(secrets_in((), os.environ))
