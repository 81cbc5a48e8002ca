"""Attention over a token tree, for training, for reading a prompt and for decoding. See attention.cpp."""

import math
from array import array
from ctypes import Structure, byref, c_float, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from claw.model.attention import AttentionOptions, KeyValueStore
from claw.model.native.library import call

MOST_PARTS = 8  # threads that share a key head in the backward pass. Each needs its own copy of the gradients


class _Heads(Structure):
    _fields_ = (("data", c_void_p), *((name, c_int64) for name in ("head_stride", "node_stride", "width")))


class _Problem(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("parents", "depths")),
        *((name, c_int64) for name in ("first", "count", "kv_heads", "sharing", "window")),
        *((name, c_float) for name in ("scale", "cap")),
        ("sinks", c_void_p),
        *((name, _Heads) for name in ("queries", "keys", "values", "outputs")),
        ("log_sums", c_void_p),
    )


class _Gradients(Structure):
    _fields_ = (("queries", _Heads), ("outputs", _Heads), ("keys_and_values", c_void_p), ("parts", c_int64))


class NativeAttention:
    """An `Attention` for one forward pass over consecutive `nodes` of the tree that `parents` and `depths` describe."""

    def __init__(self, parents: "array[int]", depths: "array[int]", nodes: range, kv_store: KeyValueStore) -> None:
        self._tree, self._kv_store = (parents, depths, nodes), kv_store

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, settings: AttentionOptions) -> Tensor:
        inputs = [_dense_rows(one.to(value.dtype)) for one in (query, *self._kv_store(layer, key, value))]
        sinks = None if settings.sinks is None else settings.sinks.float().contiguous()
        kernel = _Kernel(*self._tree, settings)
        return _Attend.apply(kernel, sinks, *inputs) if torch.is_grad_enabled() else kernel.forward(sinks, *inputs)[0]


@dataclass
class _Kernel:
    """The backward pass keeps it. So it must not hold the store, which holds the graph, or neither is ever freed."""

    parents: "array[int]"
    depths: "array[int]"
    nodes: range
    settings: AttentionOptions

    def forward(self, sinks: Tensor | None, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output, and the log of each softmax's denominator."""
        (_, heads, count, _), (_, kv_heads, _, width) = query.shape, values.shape
        output = query.new_empty(1, count, heads, width)
        log_sums = query.new_empty(kv_heads, count, heads // kv_heads, dtype=torch.float32)
        call("attention", query.dtype, byref(self._problem(sinks, query, keys, values, output, log_sums)))
        return output, log_sums

    def backward(self, gradient: Tensor, sinks: Tensor | None, *saved: Tensor) -> tuple[Tensor | None, ...]:
        """Takes the inputs and results of `forward`, and returns the inputs' gradients."""
        query, keys, values, output, log_sums = saved
        (_, kv_heads, _, width), threads = keys.shape, torch.get_num_threads()
        parts = min(threads // math.gcd(threads, kv_heads), math.ceil(2 * threads / kv_heads), MOST_PARTS)
        gradient, query_grad = _dense_rows(gradient), query.new_empty(query.shape)
        sums = log_sums.new_zeros(parts, kv_heads, self.nodes.stop, width + values.shape[3])
        grads = _Gradients(_heads(query_grad), _heads(gradient.transpose(1, 2)), sums.data_ptr(), parts)
        call("attention_backward", query.dtype, byref(self._problem(sinks, *saved)), byref(grads))
        sink_grad = None
        if sinks is not None:
            weights = (sinks - log_sums.transpose(0, 1).flatten(1)).exp()
            sink_grad = -(weights * (output[0].float() * gradient[0]).sum(2)).sum(0)
        both = sums.sum(0, keepdim=True).to(keys.dtype)
        return sink_grad, query_grad, both[..., :width], both[..., width:]

    def _problem(self, sinks: Tensor | None, *tensors: Tensor) -> _Problem:
        (query, keys, values, output, log_sums), nodes, settings = tensors, self.nodes, self.settings
        (_, heads, count, width), (_, kv_heads, stored, _) = query.shape, values.shape
        assert keys.shape == (1, kv_heads, stored, width) and count == len(nodes) and heads % kv_heads == 0
        assert nodes.stop <= min(stored, len(self.parents), len(self.depths))
        return _Problem(
            *(self.parents.buffer_info()[0], self.depths.buffer_info()[0]),
            *(nodes.start, count, kv_heads, heads // kv_heads, settings.window or 0),
            *(settings.scale or width**-0.5, settings.cap or 0, None if sinks is None else sinks.data_ptr()),
            *(_heads(query), _heads(keys), _heads(values), _heads(output.transpose(1, 2)), log_sums.data_ptr()),
        )


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: _Kernel, sinks: Tensor | None, *inputs: Tensor) -> Tensor:
        output, log_sums = kernel.forward(sinks, *inputs)
        context.kernel = kernel
        context.save_for_backward(sinks, *inputs, output, log_sums)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.kernel.backward(gradient, *context.saved_tensors)


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _heads(tensor: Tensor) -> _Heads:
    return _Heads(tensor.data_ptr(), *tensor.stride()[1:3], tensor.shape[3])
