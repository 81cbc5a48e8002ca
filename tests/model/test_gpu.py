"""What only a GPU can show. The models are made on the spot, and vLLM is not needed."""

from importlib.util import find_spec

import pytest
import torch
from test_tree import FORKED, assert_agrees, pair

import tiny
import toys
from claw.results.folder import RunFolder

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

ON_GPU = "hardware.device=cuda", "hardware.dtype=bfloat16"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_tree_and_unpacked_gradients_agree(tmp_path, dtype, tolerance):
    assert_agrees(*pair(tmp_path, "qwen3", chunk_tokens=5, device="cuda", dtype=dtype), FORKED, tolerance)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_sampler_and_learner_agree_in_bf16(train, tmp_path, tuning):
    model = f"model.path={tiny.make_model(tmp_path / 'model', 'qwen3')}", f"model.tuning={tuning}"
    metrics = RunFolder(train(*ON_GPU, *model, "env.choices=false", "sampling.max_tokens=16")).metrics()
    assert all(row["train/logprob_gap"] < 0.05 and row["train/grad_norm"] > 0 for row in metrics[1:])


@pytest.mark.parametrize("more", [[], ["train.max_lag=1"], ["hardware.learners=1"]])
def test_a_short_run_learns(train, more):
    settings = "method=rl", "eval.split=train", "eval.held_out_share=0", "train.lr=0.01", "steps=40", "eval.every=40"
    run_dir = train(
        *ON_GPU, *toys.playing("Copy"), *settings, "train.tasks_per_step=8", "train.episodes_per_task=8", *more
    )
    evaluation = RunFolder(run_dir).summary()["evaluation"]
    assert (evaluation["first"]["success"] <= 0.5, evaluation["final"]["success"]) == (True, 1)


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
@pytest.mark.parametrize("hardware", ["gpu", "multi_gpu"])
def test_vllm_and_the_learner_agree_on_their_cards(train, tmp_path, hardware):
    if hardware == "multi_gpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = f"model.path={tiny.make_model(tmp_path / 'model', head_dim=64)}", "model.context_tokens=512"
    metrics = RunFolder(train(f"hardware={hardware}", *model)).metrics()
    assert all(row["train/logprob_gap"] < 0.1 and row["train/grad_norm"] > 0 for row in metrics[1:])
