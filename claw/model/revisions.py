"""Holds a run to the commits of the hub's models that it began with, since a name there can get new files."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

log = logging.getLogger(__name__)

VARIABLE = "CLAW_REVISIONS"  # in the environment, so that ranks on any node get them too


@contextmanager
def pinned(revisions: Mapping[str, str]) -> Iterator[None]:
    """Inside the block, each of these names is loaded at its commit."""
    before = os.environ.get(VARIABLE)
    for name, commit in revisions.items():
        if pinned_revision(name) != commit and (newest := cached_revision(name)) not in (None, commit):
            log.info("%s is now at revision %.8s. The run keeps %.8s, which it began with.", name, newest, commit)
    os.environ[VARIABLE] = json.dumps(json.loads(before or "{}") | dict(revisions))
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)
        os.environ.update({VARIABLE: before} if before else {})


def pinned_revision(name: str) -> str | None:
    return json.loads(os.environ.get(VARIABLE, "{}")).get(name)


def cached_revision(name: str) -> str | None:
    """The commit that the name had when the hub was last asked. A folder has none."""
    if Path(name).is_dir():
        return None
    files = (try_to_load_from_cache(name, file) for file in ("config.json", "adapter_config.json"))
    return next((Path(file).parent.name for file in files if isinstance(file, str)), None)
