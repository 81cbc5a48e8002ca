"""Fills in what the hardware decides: the numbers of ranks and replicas, and the memory of each."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from claw.config.schema import Config, Dtype, Tuning, VllmConfig
from claw.errors import ClawError
from claw.model import machine, memory

log = logging.getLogger(__name__)


def fit_to_hardware(config: Config, gpus: int, reward_models: Sequence[memory.RewardModel] = ()) -> Config:
    if config.hardware.hosted:
        return config
    counted = _with_counts(config, gpus)
    if (device_bytes := machine.memory_bytes(config.hardware)) is None:
        if config.hardware.device != "cpu" and isinstance(engine := counted.engine, VllmConfig):  # a remote GPU
            counted.engine = replace(engine, gpu_memory_share=engine.gpu_memory_share or memory.VLLM_MAX_SHARE)
        return counted
    fitted = memory.fit(counted, device_bytes, reward_models)
    if fitted.hardware.shard_layers != config.hardware.shard_layers:
        log.info("To fit the memory, the ranks shard the base model too.")
    if (chunk := fitted.hardware.micro_batch_tokens) < config.hardware.micro_batch_tokens:
        log.info("To fit the memory, hardware.micro_batch_tokens is %d.", chunk)
    return fitted


def _with_counts(config: Config, gpus: int) -> Config:
    hardware, engine, on_gpu = config.hardware, config.engine, config.hardware.device != "cpu"
    learners = (max(1, gpus // 2) if on_gpu else 1) if hardware.learners is None else hardware.learners
    wanted = learners
    if isinstance(engine, VllmConfig) and not engine.url:
        if on_gpu and hardware.dtype == Dtype.float32 and config.model.tuning is Tuning.lora:
            raise ClawError("On a GPU, vLLM's adapters need 16 bits. Drop hardware.dtype, or use engine=transformers.")
        left = (gpus - learners) // engine.tensor_parallel if on_gpu and learners else 1
        engine = replace(engine, replicas=(replicas := engine.replicas or max(1, left)))
        wanted += replicas * engine.tensor_parallel
        if on_gpu and not learners and (wanted > 1 or hardware.cluster):
            raise ClawError("With hardware.learners=0, one replica shares the run's own GPU. Use hardware=multi_gpu.")
    if on_gpu and learners and wanted > gpus:
        problem = f"{learners} learner ranks and the replicas need {wanted} GPUs, and there are {gpus}."
        remedy = "Lower hardware.learners, engine.replicas or engine.tensor_parallel, or use hardware=gpu."
        raise ClawError(f"{problem} {remedy}")
    return replace(config, hardware=replace(hardware, learners=learners), engine=engine)
