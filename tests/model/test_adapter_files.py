"""Adapters of the families whose checkpoints wrap their language model."""

import warnings

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import tiny
from families import make_family

REPLY = tiny.reply((2, 3, 4, 5), (6, 7, 8))


@pytest.fixture(scope="module", params=["qwen3_5", "gemma3", "mistral3"])
def trained(request, tmp_path_factory):
    path = make_family(tmp_path_factory.mktemp(request.param), request.param)
    network = tiny.network_of(path, trained=False)
    tiny.train_a_step(network)
    return path, network


def test_the_keys_are_the_language_models_in_the_checkpoint_and_peft_reads_them(trained, tmp_path):
    path, network = trained
    network.save_weights(tmp_path)
    keys = load_file(tmp_path / "adapter_model.safetensors").keys()
    wrapped = {key for key in keys if key.startswith("base_model.model.model.language_model.layers.")}
    assert wrapped and keys - wrapped <= {key.replace("language_model.", "") for key in wrapped}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        stock = PeftModel.from_pretrained(tiny.stock_model(path), tmp_path)
    assert torch.allclose(tiny.stock_sampled(stock, *REPLY), network.sampled_logprobs([REPLY]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["claw", "peft"])  # earlier releases stored PEFT's own files
def test_it_is_loaded_again_and_can_be_gone_on_from(trained, tmp_path, writer):
    path, network = trained
    (network.save_weights if writer == "claw" else network.model.save_pretrained)(tmp_path)
    resumed = tiny.network_of(path, trained=False)
    resumed.load_weights(tmp_path)
    assert all(map(torch.equal, resumed.trainable(), network.trainable()))
    given = tiny.network_of(str(tmp_path), trained=False)
    assert torch.equal(given.sampled_logprobs([REPLY]), network.sampled_logprobs([REPLY]))
