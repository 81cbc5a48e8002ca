"""Reads Parquet files and Hugging Face data sets. Both libraries are slow to import, so they are loaded on demand."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from claw.data.taskfiles.rows import Row
from claw.data.taskfiles.splits import SplitChoice
from claw.data.taskfiles.values import to_json_text
from claw.errors import ClawError, first_line
from claw.markup import parse_json

BATCH_ROWS = 1024
PADDED = {"tool_calls", "function_call", "arguments", "tools", "functions"}  # keys under which a null means absent
HUB_PREFIX = "hf:"
HUB_NAME = re.compile(r"(?P<owner>\w[\w-]*)/(?P<name>\w[\w.-]*)(:[^:]+)?", re.ASCII)
FILE_SUFFIX = re.compile(r"\.\d*[A-Za-z]\w*$")


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)  # a little at a time
            yield from _rows(parquet.iter_batches(BATCH_ROWS, use_threads=False), path)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise ClawError(f"{path} is not a complete Parquet file: {first_line(error)}") from error


def read_folder(path: Path, split: SplitChoice) -> Iterator[Row]:
    if not any((path / name).is_file() for name in ("state.json", "dataset_dict.json")):
        raise ClawError(f"{path} is a folder that save_to_disk did not write. Give one of its files.")
    import datasets

    return _data_set(lambda: datasets.load_from_disk(str(path)), str(path), split, "Save it again.")


def is_on_hub(name: str) -> bool:
    """A name with a file suffix or an existing folder is taken for a mistyped path, and is never sent to the hub."""
    found = HUB_NAME.fullmatch(name)
    if found is None:
        return name.startswith(HUB_PREFIX)
    return not (FILE_SUFFIX.search(found["name"]) or Path(found["owner"]).exists())


def read_hub(source: str, split: SplitChoice) -> Iterator[Row]:
    import datasets

    name, _, subset = source.removeprefix(HUB_PREFIX).partition(":")
    remedy = f"There is no such file here either. If it has subsets, name one: {name}:SUBSET."
    return _data_set(lambda: datasets.load_dataset(name, subset or None), source, split, remedy)


def _data_set(load: Callable[[], Any], source: str, split: SplitChoice, remedy: str) -> Iterator[Row]:
    try:
        data = load()
    except Exception as error:  # the hub, the file system and each format have errors of their own
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise ClawError(f"Cannot load the data set {source}: {cause}. {remedy}") from error
    if isinstance(data, dict):
        name = split.choose(list(data), source)
        data = data[name]
        source = f"{source}, {name}"
    else:
        split.expect_none(source)
    return _rows(data.with_format("arrow").iter(BATCH_ROWS), source)


def _rows(batches: Iterable[Any], source: object) -> Iterator[Row]:
    for number, values in enumerate(chain.from_iterable(map(_records, batches)), 1):
        yield Row(f"{source}, row {number}", values)


def _records(batch: Any) -> list[dict[str, Any]]:
    for number, column in enumerate(batch.columns):
        if column.type == "float32":  # cast through text, or 0.1 would become 0.10000000149
            batch = batch.set_column(number, batch.column_names[number], column.cast("string").cast("float64"))
    records = batch.to_pylist()
    for field in batch.schema:
        if field.type.num_fields or _is_json(field.type):
            for record in records:
                record[field.name] = _restored(record[field.name], field.type, field.name in PADDED)
    return json.loads(json.dumps(records, default=to_json_text))


def _restored(value: Any, kind: Any, padded: bool) -> Any:
    """Returns a value as it was before Arrow stored it.

    Arrow gives all objects of a column one type. Where that is `padded`, each call has the arguments of all the
    others as nulls, and a whole number is a float if another call has a fraction there.
    """
    if isinstance(value, str) and _is_json(kind):
        return parse_json(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(one, kind.value_type, padded) for one in value]
    if isinstance(value, dict) and kind.num_fields:
        inner = PADDED | {"content"} if "role" in value else PADDED
        kept = (field for field in kind if not (padded and value[field.name] is None))
        return {one.name: _restored(value[one.name], one.type, padded or one.name in inner) for one in kept}
    return int(value) if padded and isinstance(value, float) and value.is_integer() else value


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
