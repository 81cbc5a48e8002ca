"""A whole layer as one call. In decoding, Python between the kernels takes a quarter of the time. See layer.cpp."""

from array import array
from collections.abc import Sequence
from ctypes import Structure, byref, c_float, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from claw.model.attention import KeyValueStore
from claw.model.lora import Projection
from claw.model.native.attention import NativeAttention
from claw.model.native.frozen import Strips
from claw.model.native.library import call


@dataclass(eq=False)
class LayerParts:
    index: int
    heads: int
    kv_heads: int
    scale: float
    residual_scale: float
    norms: Sequence[Any]  # before attention, after it, and any of the queries and the keys
    projections: Sequence[Projection]  # qkv, output, narrow, and the one or two that widen


class _Projection(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("inputs", "outputs")),
        *((name, c_void_p) for name in ("strips", "bias")),
        ("rank", c_int64),
        *((name, c_void_p) for name in ("down", "up")),
    )


class _Layer(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("heads", "kv_heads")),
        *((name, c_float) for name in ("scale", "residual_scale", "epsilon")),
        ("norms", c_void_p * 4),
        ("projections", _Projection * 5),
    )


class CacheAttention(NativeAttention):
    """Attention over a prefix cache, which can also run the layer around it.

    `stores` and `described` belong to the cache, since they hold for one set of weights and one adapter.
    """

    def __init__(
        self,
        tree: tuple["array[int]", "array[int]", range],
        kv_store: KeyValueStore,
        stores: dict[object, Tensor],
        described: dict[LayerParts, Any],
    ) -> None:
        super().__init__(*tree, kv_store)
        self._stores, self._described = stores, described

    def run_layer(
        self, parts: LayerParts, states: Tensor, window: int | None, angles: Sequence[Tensor] | None
    ) -> Tensor | None:
        """Returns None if the stores must grow first, or if the weights are packed for one of torch's kernels."""
        (parents, depths, nodes), keys = self._tree, self._stores.get(("keys", parts.index))
        if keys is None or (room := keys.shape[2]) < nodes.stop:
            return None
        if parts not in self._described:
            self._described[parts] = _describe(parts)
        if (layer := self._described[parts]) is None:
            return None
        assert (states.shape[1], states.dtype) == (len(nodes), torch.float32)
        cos, sin = (one.to(states.dtype).contiguous() for one in angles) if angles else (None, None)
        assert cos is None or cos.shape == (1, len(nodes), keys.shape[3])
        tree = parents.buffer_info()[0], depths.buffer_info()[0], nodes.start, len(nodes), window or 0
        stores, outputs = (room, keys, self._stores["values", parts.index]), states.new_empty(states.shape)
        call("whole_layer", states.dtype, byref(layer), *tree, *stores, cos, sin, states.contiguous(), outputs)
        return outputs


def _describe(parts: LayerParts) -> _Layer | None:
    norms = tuple(norm.weight.data_ptr() for norm in parts.norms)
    layer = _Layer(
        parts.heads, parts.kv_heads, parts.scale, parts.residual_scale, parts.norms[0].variance_epsilon, norms
    )
    layer.kept_alive = []
    for projection, described in zip(parts.projections, layer.projections, strict=False):
        strips = getattr(projection.base, "packed", None)
        if not isinstance(strips, Strips) or strips.spare:
            return None
        described.inputs, described.strips = strips.inputs, strips.weight.data_ptr()
        described.outputs, described.bias = strips.outputs, strips.bias.data_ptr()
        if adapter := projection.active_matrices():
            down, up = (matrix.float().contiguous() for matrix in adapter)
            described.rank, described.down, described.up = len(up), down.data_ptr(), up.data_ptr()
            layer.kept_alive += down, up
    return layer
