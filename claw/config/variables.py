"""`${oc.env:NAME}` in a setting. It may be a secret, so only the reference is stored or shown."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from claw.config.checks import Values, dotted, flatten, plain
from claw.errors import ClawError, first_line

VARIABLE = r"\$\{\s*oc\.env\s*:(?:[^{}]|\{[^{}]*\})*\}"
REFERENCE = re.compile(rf"\$\{{oc\.decode:\s*{VARIABLE}\}}|{VARIABLE}")
MASKED = re.compile(r"claw_variable_([0-9a-f]+)_")
SHORTEST_SECRET = 8  # a shorter value would match ordinary words in a message

_READ: dict[str, str] = {}  # the reference to each value that this process has read


def has_reference(value: Any) -> bool:
    return bool(REFERENCE.search(json.dumps(value, default=str)))


def references(values: Values) -> Values:
    """The settings that read a variable, by dotted key."""
    return {key: value for key, value in flatten(values) if has_reference(value)}


def masked(value: Any) -> Any:
    """Spells each reference as a plain word, which OmegaConf leaves alone."""
    return with_texts(value, lambda text: REFERENCE.sub(lambda one: f"claw_variable_{one[0].encode().hex()}_", text))


def unmasked(value: Any) -> Any:
    return with_texts(value, lambda text: MASKED.sub(lambda one: bytes.fromhex(one[1]).decode(), text))


def read_variables(key: str, value: Any) -> Any:
    """Returns the value of a setting that holds references."""

    def read(text: str) -> Any:
        for reference in REFERENCE.findall(text):
            _READ[str(OmegaConf.create([reference])[0])] = reference
        return plain(OmegaConf.create([text]), resolve=True)[0]

    try:
        return with_texts(value, read)
    except OmegaConfBaseException as error:
        raise ClawError(f"Cannot fill in {key}: {first_line(error)}. Set that variable.") from error


def resolved_but_variables(composed: DictConfig, section: str = "") -> Any:
    """Resolves every interpolation but the references, also where one key takes a reference from another."""
    node = composed[section] if section else composed
    values = plain(node, resolve=True, throw_on_missing=True)
    raw = plain(composed)
    if not has_reference(raw):
        return values
    hidden = OmegaConf.create(masked(raw))
    OmegaConf.copy_cache(composed, hidden)  # so that ${now:...} is the same moment

    def as_written(key: str, value: Any) -> Any:
        found = OmegaConf.select(hidden, key, throw_on_resolution_failure=False)
        if OmegaConf.is_dict(found):
            return value
        written = unmasked(plain(found, resolve=True) if OmegaConf.is_list(found) else found)
        return written if has_reference(written) and read_variables(key, written) == value else value

    return mapped(values, as_written, section)


def mapped(values: Any, change: Callable[[str, Any], Any], prefix: str = "") -> Values:
    """Returns a copy, with `change(dotted key, value)` in the place of each value. A table comes before its keys."""
    changed = {}
    for name, value in values.items():
        key = dotted(prefix, name)
        value = change(key, value)
        changed[name] = mapped(value, change, key) if isinstance(value, dict) else value
    return changed


def replaced(values: Values, by_key: Values) -> Values:
    return mapped(values, by_key.get)


def concealed(message: str) -> str:
    """Puts its reference in the place of each value that came from the environment."""
    for value in sorted(_READ, key=len, reverse=True):
        if len(value) >= SHORTEST_SECRET:
            message = message.replace(value, _READ[value])
    return message


@contextmanager
def concealing_errors() -> Iterator[None]:
    try:
        yield
    except ClawError as error:
        error.args = (concealed(str(error)),)
        raise


def with_texts(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: with_texts(one, change) for key, one in value.items()}
    if isinstance(value, list):
        return [with_texts(one, change) for one in value]
    return change(value) if isinstance(value, str) else value
