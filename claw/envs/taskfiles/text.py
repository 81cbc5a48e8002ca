"""A file's bytes as text."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from claw.errors import ClawError, first_line

log = logging.getLogger(__name__)

CODECS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f": "zstd"}  # by a file's first bytes
PACKED_SUFFIXES = (".gz", ".bz2", ".zst")


def read_text(path: Path, start: bytes, encoding: str | None, max_bytes: int) -> tuple[str, str]:
    """The text, and the suffix that the file has once it is unpacked."""
    codec = CODECS.get(start[:3])
    data = _unpack(path, codec, max_bytes) if codec else path.read_bytes()
    inner = Path(path.stem) if path.suffix.lower() in PACKED_SUFFIXES else path
    return _decode(data, encoding, path), inner.suffix.lower()


def _unpack(path: Path, codec: str, max_bytes: int) -> bytes:
    import pyarrow

    try:
        with path.open("rb") as file:
            data = pyarrow.input_stream(file, compression=codec).read(max_bytes + 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise ClawError(
            f"{path} is not a complete {codec} file: {first_line(error)}. Fetch or pack it again."
        ) from error
    if len(data) > max_bytes:
        raise ClawError(f"{path} unpacks to over {max_bytes // 2**20} MiB. Give a part of it.")
    return data


def _decode(data: bytes, encoding: str | None, path: Path) -> str:
    try:
        return data.decode(encoding or json.detect_encoding(data)).lstrip("\ufeff")
    except LookupError as error:
        raise ClawError(f"There is no encoding '{encoding}'. Set env.encoding to one such as cp1251.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        # With any whole UTF-8 character in it, the file is of mixed origin, and no one encoding reads it.
        if encoding is None and data.decode(errors="ignore").isascii():
            with suppress(UnicodeDecodeError):
                text = data.decode("cp1252")
                log.warning("%s is not UTF-8, so it is read as Windows-1252. If it is not, set env.encoding.", path)
                return text
        problem = f"{path}, line {line} is not {error.encoding} text."
        raise ClawError(f"{problem} Save the file as UTF-8, or set env.encoding.") from error
