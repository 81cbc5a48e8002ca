"""Turns plain settings into a dataclass, or says in one line what is wrong with them."""

import difflib
import json
import math
import operator
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any, TypeVar, cast

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from claw.config.lent import LENT
from claw.config.renamed import current_path
from claw.errors import ClawError, first_line

Settings = TypeVar("Settings")

YES_OR_NO, QUOTED = re.compile(r"(?i)(?<![^\[,])\s*(yes|no|on|off)\s*(?![^\],])"), r"'\1'"
TEMPLATE = re.compile(r"(\+*env\.(?:prompt|hint))=(?!['\"]|\$\{)(.*\{.*)", re.DOTALL)
BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
TRL_NAMES = {
    "beta": "method.kl_weight",
    "epsilon": "method.clip_low",
    "epsilon_high": "method.clip_high",
    "learning_rate": "train.lr",
    "max_completion_length": "sampling.max_tokens",
    "max_steps": "steps",
    "num_generations": "train.episodes_per_task",
    "num_iterations": "train.epochs",
}


def typed(kind: type[Settings], values: Mapping[str, Any], prefix: str = "") -> Settings:
    return kind(**_arguments(kind, values, prefix))


def _arguments(kind: Any, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    for key, value in flatten(values):
        if "${" in str(value):  # these may come from a request, which must not reach OmegaConf's resolvers
            raise ClawError(f"{dotted(prefix, key)} may not hold '${{'.")
    schema = OmegaConf.structured(kind)
    try:
        merged: Any = OmegaConf.merge(schema, values)
        _check_bounds(merged, prefix)
        given = {field.name: merged[field.name] for field in fields(kind) if field.init}
        return {name: OmegaConf.to_object(one) if OmegaConf.is_config(one) else one for name, one in given.items()}
    except OmegaConfBaseException as error:
        known = (key for key, _ in flatten(cast(Any, OmegaConf.to_container(schema))))
        raise explain(error, (dotted(prefix, key) for key in known), prefix) from error


def parse_arguments(arguments: list[str]) -> dict[str, Any]:
    for argument in arguments:
        if "=" not in argument:
            raise ClawError(f"Cannot read '{argument}'. Settings look like key=value; --help lists them.")
    try:
        return cast(Any, OmegaConf.to_container(OmegaConf.from_dotlist(list(map(_quote_words, arguments)))))
    except (OmegaConfBaseException, YAMLError) as error:
        raise ClawError(f"Cannot read the settings: {first_line(error)}.") from error


def quote_template(argument: str) -> str:
    """Quotes a prompt template again, since Hydra would read its braces as a dict."""
    found = TEMPLATE.fullmatch(argument)
    return f"{found[1]}={QuotedString(found[2], Quote.single).with_quotes()}" if found else argument


def _quote_words(argument: str) -> str:
    """Quotes templates and yes/no/on/off, which YAML would read as booleans and `claw run` reads as text."""
    if found := TEMPLATE.fullmatch(argument):
        return f"{found[1]}={json.dumps(found[2], ensure_ascii=False)}"
    key, _, value = argument.partition("=")
    listed = value.startswith("[") and not {"'", '"'} & set(value)
    return f"{key}={YES_OR_NO.sub(QUOTED, value)}" if listed or YES_OR_NO.fullmatch(value) else argument


def locate(target: str) -> Any:
    if target in LENT:
        return LENT[target]
    try:
        return pkgutil.resolve_name(current_path(target))
    except (ImportError, AttributeError, ValueError) as error:
        remedy = "Give module.NAME, in a module that Python can find."
        raise ClawError(f"Cannot import '{target}' ({first_line(error)}). {remedy}") from error


def construct(kind: Any, options: Mapping[str, Any], prefix: str) -> Any:
    """Calls `kind` with these options. For a dataclass, checks them against its fields' types and bounds first."""
    try:
        checked = _known_arguments(cast(Any, kind), json.dumps(options), prefix) if is_dataclass(kind) else options
        return kind(**deepcopy(checked))
    except (TypeError, ValueError) as error:
        raise ClawError(f"{kind.__name__} refuses its options: {error}") from error


@lru_cache(maxsize=16)
def _known_arguments(kind: Any, options: str, prefix: str) -> dict[str, Any]:
    """Cached, since checking takes milliseconds, and a server makes thousands of environments from one config."""
    return _arguments(kind, json.loads(options), prefix)


def explain(error: OmegaConfBaseException, known: Iterable[str], prefix: str = "") -> ClawError:
    key = dotted(prefix, str(error.full_key or ""))
    if isinstance(error, ConfigAttributeError | ConfigKeyError):
        return unknown_key(key, known)
    if isinstance(error, MissingMandatoryValue):
        return ClawError(f"{key} has no default. Set it with {key}=VALUE.")
    return ClawError(f"Bad value for {key or 'a setting'}: {first_line(error)}.")


def unknown_key(key: str, known: Iterable[str]) -> ClawError:
    names = list(known)
    leaf = key.rpartition(".")[2]
    close = difflib.get_close_matches(key, names, n=1, cutoff=0.7) or [n for n in names if n.endswith(f".{leaf}")]
    close = [TRL_NAMES[leaf]] if TRL_NAMES.get(leaf) in names else close
    remedy = f"Did you mean {close[0]}?" if close else "--help lists the settings."
    return ClawError(f"There is no setting '{key}'. {remedy}")


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, dotted(prefix, key))
        else:
            yield dotted(prefix, key), value


def dotted(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix and key else prefix or str(key)


def _check_bounds(settings: Any, prefix: str) -> None:
    for field in fields(cast(Any, OmegaConf.get_type(settings))):
        key, value = dotted(prefix, field.name), settings[field.name]
        if OmegaConf.is_dict(value) and is_dataclass(OmegaConf.get_type(value)):
            _check_bounds(value, key)
        elif isinstance(value, float) and not math.isfinite(value):
            raise ClawError(f"Bad value for {key}: it must be a finite number, not {value}.")
        for bound, limit in field.metadata.items():
            if bound in BOUNDS and value is not None and not BOUNDS[bound](value, limit):
                raise ClawError(f"Bad value for {key}: it must be {bound.replace('_', ' ')} {limit}, not {value}.")
