"""Reads W&B's offline files back: a 7-byte header, then a LevelDB-style log of protobuf records."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEAD = 32768, 7


def records(run_dir):
    for path in sorted((run_dir / "wandb").glob("offline-run-*/*.wandb")):
        data, at, message = path.read_bytes(), HEAD, b""
        while at + HEAD <= len(data):
            if BLOCK - at % BLOCK < HEAD:
                at += BLOCK - at % BLOCK
                continue
            _, length, kind = struct.unpack_from("<IHB", data, at)
            message += data[at + HEAD : at + HEAD + length]
            at += HEAD + length
            if kind in (1, 4):
                yield Record.FromString(message)
                message = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(run_dir):
    return [values(record.history.item) for record in records(run_dir) if record.HasField("history")]


def runs(run_dir):
    return [record.run for record in records(run_dir) if record.HasField("run")]
