"""Reads a row's pictures: files that it names, data URLs, or the bytes of a data set's image column."""

from pathlib import Path
from typing import Any

from claw.envs.taskfiles.columns import ABSENT, find, no_column_error
from claw.envs.taskfiles.rows import Row
from claw.envs.taskfiles.values import is_blank, parse_nested
from claw.errors import ClawError
from claw.pictures import MAX_BYTES, MAX_PICTURES, Picture, bytes_of_url


def picture_sources(row: Row, column: str) -> list[str]:
    """Paths and data URLs. A row may have none."""
    value = find(row.values, column)
    value = parse_nested(value.strip()) if isinstance(value, str) else value
    given = [one for one in (value if isinstance(value, list) else [value]) if one is not ABSENT and not is_blank(one)]
    if len(given) > MAX_PICTURES:
        raise ClawError(f"{row.place} has over {MAX_PICTURES} pictures. Give fewer.")
    return [_source(one, row.place) for one in given]


class PictureFiles:
    """The files that a task file names. No other is ever read, so a caller's own task cannot name one."""

    def __init__(self, task_file: str, column: str) -> None:
        path = Path(task_file).expanduser().absolute()
        self._folder, self._column = path if path.is_dir() else path.parent, column
        self.paths: set[str] = set()
        self._found_column = False

    def resolve(self, row: Row) -> Row:
        """Returns the row with absolute paths. The pictures themselves are read only when their task starts."""
        self._found_column |= find(row.values, self._column) is not ABSENT
        sources = [one if _is_data(one) else self._path(one, row.place) for one in picture_sources(row, self._column)]
        old = find(row.values, self._column)
        others = {name: value for name, value in row.values.items() if not (sources and value is old)}
        return Row(row.place, others | {self._column: sources})

    def require_column(self, row: Row) -> None:
        if not self._found_column:
            others = [name for name in row.values if name != self._column]
            raise no_column_error(row.place, self._column, others, "Name the pictures' column with env.image.")

    def _path(self, name: str, place: str) -> str:
        if "://" in name:
            raise ClawError(f"{place}: claw fetches no URL. Download the picture, and give its path.")
        path = self._folder / Path(name.replace("\\", "/")).expanduser()
        try:
            is_file = path.is_file()
        except (OSError, ValueError):
            is_file = False
        if not is_file:
            raise ClawError(f"{place}: there is no picture {str(path)[:200]}. A path starts at the task file's folder.")
        self.paths.add(str(path))
        return str(path)


def read_picture(source: str, is_known_path: bool) -> bytes:
    """An error names the file."""
    if not is_known_path:
        return Picture(bytes_of_url(source)).data
    try:
        with Path(source).open("rb") as file:
            return Picture(file.read(MAX_BYTES + 1)).data
    except (ClawError, OSError) as error:
        raise ClawError(f"{source}: {error}") from error


def _source(value: Any, place: str) -> str:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url") or value.get("image")
    if not isinstance(value, str):
        raise ClawError(f"{place} has a picture that is no path, data URL or bytes. Fix it, or remove the row.")
    return value.strip()


def _is_data(source: str) -> bool:
    return source[:5].lower() == "data:"
