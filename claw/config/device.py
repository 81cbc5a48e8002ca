"""The one place that knows the kinds of device, and what each can do. Importing it loads no torch."""

import math
from typing import NamedTuple

HOST, GPU = "cpu", "cuda"


class Sizes(NamedTuple):
    """The sizes that a tensor's side is padded to, so that few shapes occur."""

    least: int
    per_doubling: int

    def above(self, size: int) -> int:
        step = max(self.least, (1 << max(size, 1).bit_length() - 1) // self.per_doubling)
        return -(-size // step) * step


POWERS_OF_TWO = Sizes(1, 1)


class DeviceKind(NamedTuple):
    """The defaults are safe on any accelerator."""

    is_host: bool = False  # it computes in the machine's own memory
    replays_graphs: bool = False  # a pass can be recorded once, and replayed without Python
    decoding_rows: Sizes = POWERS_OF_TWO
    decoding_keys: Sizes = POWERS_OF_TWO._replace(least=128)
    attention_call_cost: int = 2_000_000  # of one more attention call, in masked query-key pairs
    sparse_attention_from: int | None = None  # nodes in a pass, from which FlexAttention is used
    mask_alignment: int = 1  # that its attention kernel wants of a mask's rows
    collectives: str = "gloo"  # the library through which ranks communicate
    visible_variable: str = ""  # that lists the devices which a process may see
    max_cache_tokens: int = 2**20  # that the embedded engine's cache gets by default
    max_cache_bytes: float = math.inf


KINDS = {  # a run refuses any other
    HOST: DeviceKind(
        is_host=True,
        decoding_rows=Sizes(1, 4096),  # a padded row costs a CPU as much as a real one
        decoding_keys=Sizes(8, 16),
        attention_call_cost=8_192,
        max_cache_tokens=2**18,  # even its untouched pages take address space
        max_cache_bytes=16 * 2**30,  # several runs may share a large machine
    ),
    GPU: DeviceKind(
        replays_graphs=True,
        sparse_attention_from=128,
        mask_alignment=16,
        collectives="nccl",
        visible_variable="CUDA_VISIBLE_DEVICES",
    ),
}


def kind_of(device: object) -> DeviceKind:
    """Takes a name such as `cuda:1`, or torch's device."""
    return KINDS.get(str(device).partition(":")[0], DeviceKind())


def is_host(device: object) -> bool:
    return kind_of(device).is_host


def only_gpus(gpus: str | None) -> dict[str, str]:
    """The variables with which a child process sees only these cards. With none, it sees the same."""
    return {KINDS[GPU].visible_variable: gpus} if gpus else {}
