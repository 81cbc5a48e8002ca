"""The CPU's kernels, against plain formulas in fp64."""

import gc
import platform
import weakref
from array import array
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_tree import FORKED, assert_agrees, pair
from torch.nn.functional import rms_norm, silu

import tiny
from claw.model.attention import AttentionOptions
from claw.model.native import library, rows
from claw.model.native.attention import NativeAttention
from claw.model.native.lora import add_low_rank
from claw.model.tree import ROOT

dtypes = st.sampled_from([torch.float32, torch.bfloat16])
widths = st.sampled_from([1, 3, 8, 16, 20, 48, 64, 87, 130])
seeds, thread_counts = st.integers(0, 99), st.integers(1, 5)
older = pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")


@pytest.fixture(params=["native", *(pytest.param(level, marks=older) for level in ("x86-64-v3", "x86-64"))])
def target(request, monkeypatch):
    """Processors with narrower vectors get other tiles."""
    monkeypatch.setattr(library, "load", cache(library.load.__wrapped__))
    if request.param != "native":
        monkeypatch.setattr(library, "target_flags", lambda: [f"-march={request.param}"])


def noise(dtype, *shapes):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def assert_same(kernel, formula, inputs, threads=1):
    """The output, with and without gradients, and each input's gradient."""
    own, exact = ([one.to(dtype, copy=True).requires_grad_() for one in inputs] for dtype in (None, torch.float64))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        output, expected = kernel(*own), formula(*exact)
        gradient = torch.randn_like(output)
        found = output, *torch.autograd.grad(output, own, gradient)
        with torch.no_grad():
            assert torch.equal(kernel(*own), output)
    tolerance = 1e-5 if output.dtype == torch.float32 else 2e-2
    for one, right in zip(found, (expected, *torch.autograd.grad(expected, exact, gradient.double())), strict=True):
        assert (one - right).norm() <= tolerance * (right.norm() + right.numel() ** 0.5)


@st.composite
def trees(draw):
    """Chains that hang from random nodes, so not depth first."""
    parents, depths = array("q"), array("q")
    for length in draw(st.lists(st.sampled_from([1, 1, 2, 7, 60]), min_size=1, max_size=12)):
        parent = draw(st.integers(ROOT, len(parents) - 1))
        for _ in range(length):
            depths.append(0 if parent == ROOT else depths[parent] + 1)
            parents.append(parent)
            parent = len(parents) - 1
    return parents, depths, range(draw(st.integers(0, len(parents) - 1)), len(parents))


def written_out_attention(tree, window, cap, query, keys, values, sinks=None):
    (parents, depths, nodes), sharing = tree, query.shape[1] // keys.shape[1]
    seen = torch.zeros(len(nodes), len(parents), dtype=torch.bool)
    for row, node in enumerate(nodes):
        key = node
        while key != ROOT and not (window and depths[node] - depths[key] >= window):
            seen[row, key], key = True, parents[key]
    scores = query @ keys.repeat_interleave(sharing, 1).mT / query.shape[3] ** 0.5
    weights = (cap * (scores / cap).tanh() if cap else scores).exp() * seen
    totals = weights.sum(3, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights / totals @ values.repeat_interleave(sharing, 1)).transpose(1, 2)


def test_attention(target):
    heads = st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 4, 20]))
    extras = st.tuples(st.sampled_from([None, 1, 5, 70]), st.sampled_from([None, 2.0]), st.booleans())

    @settings(max_examples=60)
    @given(trees(), heads, widths, widths, extras, dtypes, thread_counts, seeds)
    def check(tree, heads, width, value_width, extras, dtype, threads, seed):
        torch.manual_seed(seed)
        (kv_heads, sharing), (window, cap, has_sinks), nodes = heads, extras, tree[2]
        stored = [(1, kv_heads, nodes.stop, one) for one in (width, value_width)]
        inputs = noise(dtype, (1, kv_heads * sharing, len(nodes), width), *stored, *[kv_heads * sharing] * has_sinks)

        def kernel(query, keys, values, sinks=None):
            attention = NativeAttention(*tree, lambda *_: (keys, values))
            return attention(0, query, keys, values, AttentionOptions(None, window, cap, sinks))

        assert_same(kernel, lambda *given: written_out_attention(tree, window, cap, *given), inputs, threads)

    check()


def test_attention_in_bf16_keeps_small_differences_between_large_scores():
    """Qwen2's keys have a bias in the hundreds."""
    torch.manual_seed(0)
    query, keys, values = noise(torch.bfloat16, (1, 1, 1, 8), (1, 1, 20, 8), (1, 1, 20, 8))
    query[..., 0] = keys[..., 0] = 250
    attention = NativeAttention(
        array("q", range(-1, 19)), array("q", range(20)), range(19, 20), lambda *_: (keys, values)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(query.double(), keys.double(), values.double())
    found = attention(0, query, keys, values, AttentionOptions(None, None, None, None))
    assert torch.allclose(found.double(), expected, atol=0.02)


def test_the_adapter(target):
    @given(st.integers(1, 60), widths, widths, widths, dtypes, thread_counts, seeds)
    def check(count, inputs, rank, outputs, dtype, threads, seed):
        torch.manual_seed(seed)
        given = *noise(dtype, (count, outputs), (count, inputs)), *noise(torch.float32, (inputs, rank), (rank, outputs))
        assert_same(
            lambda base, *rest: add_low_rank(base.clone(), *rest), lambda y, x, a, b: y + x @ a @ b, given, threads
        )

    check()


def test_norms_rotations_and_gates(target):
    @given(st.sampled_from([1, 7, 200]), widths, dtypes, thread_counts, seeds)
    def check(count, half, dtype, threads, seed):
        torch.manual_seed(seed)
        states, values, weight = noise(dtype, (1, count, 3, 2 * half), (1, count, 3, 2 * half), 2 * half)
        angles = torch.randn(1, count, half).repeat(1, 1, 2)
        cos, sin, heads = angles.cos().to(dtype), angles.sin().to(dtype), states.transpose(1, 2)

        def rotated(states):
            return states * cos + torch.cat([-states[..., half:], states[..., :half]], -1) * sin

        def normed(states):
            return rms_norm(states, weight.shape, weight.double(), 0.01)

        assert_same(lambda states: rows.rms_norm(states, weight, 0.01), normed, [heads], threads)
        assert_same(lambda states: rows.rotate(states, cos, sin), rotated, [heads], threads)
        assert_same(rows.swiglu, lambda gates, values: silu(gates) * values, [30 * states, values], threads)

    check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_is_not_a_number_stays_so(dtype):
    """A step with such a gradient is skipped, so no kernel may hide it."""
    broken, sound = torch.full((1, 1, 2, 8), torch.nan, dtype=dtype), torch.ones(1, 1, 2, 8, dtype=dtype)
    attention = NativeAttention(array("q", [ROOT, 0]), array("q", [0, 1]), range(2), lambda *_: (broken, sound))
    assert attention(0, sound, broken, sound, AttentionOptions(None, None, None, None)).isnan().all()
    assert rows.swiglu(broken, sound).isnan().all()


def test_an_interrupted_pass_keeps_nothing_alive(model_path):
    def loss(*_):
        raise KeyboardInterrupt

    network = tiny.network_of(model_path)
    decoder = weakref.ref(network.model.get_decoder())
    with pytest.raises(KeyboardInterrupt):
        network.score(FORKED, loss)
    del network
    gc.collect()
    assert decoder() is None


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler", "g++ -fno-such-flag"])
def test_torch_takes_over_without_a_compiler_and_says_so_once(tmp_path, monkeypatch, said, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(library, "load", cache(library.load.__wrapped__))
    assert_agrees(*pair(tmp_path, "llama"), FORKED)
    assert said().count("need g++") == 1


@pytest.mark.slow
def test_kernels_are_compiled_once_for_each_processor(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    def files_after_loading():
        assert library.load.__wrapped__(torch.float32)
        return {(file.name, file.stat().st_mtime_ns) for file in (tmp_path / "hub" / "claw").iterdir()}

    first = files_after_loading()
    assert files_after_loading() == first
    monkeypatch.setattr(library, "processor", lambda: {"cpu_name": "another"})
    assert (len(first), len(files_after_loading())) == (1, 2)
