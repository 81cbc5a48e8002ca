"""Times whole steps of TRL's GRPOTrainer on one workload."""

import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from bench.workloads import LEARNING_RATE, LORA_ALPHA, LORA_RANK, MODEL, WORKLOADS, Workload, reward

NO_TOKEN = 10**6  # as the end token, so that every reply has its full length
# Left to itself, continuous batching would take most of the machine's memory. Prefixes are shared in whole blocks.
CPU_BATCHING = {"block_size": 32, "num_blocks": 512, "max_batch_tokens": 512}


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def play_turns(workload: Workload, prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """One merged sequence an episode, each turn generated as TRL's own tool loop does it."""
    tokenizer = trainer.processing_class
    starts = [tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"] for prompt in prompts]
    merged: list[list[int]] = [[] for _ in prompts]
    written: list[list[int]] = [[] for _ in prompts]
    for turn in range(1, workload.turns + 1):
        contexts = [start + rest for start, rest in zip(starts, merged, strict=True)]
        replies, *_ = trainer._generate_single_turn(contexts, None, {}, 1)
        for ids, mask, reply in zip(merged, written, replies, strict=True):
            text = workload.observation(0, turn, tokenizer.decode(reply))
            framed = f"<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
            observed = tokenizer.encode(framed) if turn < workload.turns else []
            ids += reply + observed
            mask += [1] * len(reply) + [0] * len(observed)
    return {"prompt_ids": starts, "completion_ids": merged, "logprobs": None, "env_mask": written}


def measure(
    name: str, steps: int, micro_batch: int, dtype: str, continuous_batching: bool, adapted_model: Any = None
) -> dict[str, Any]:
    workload, tokens = WORKLOADS[name], list[int]()

    def rewards(prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        starts = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        tokens.append(sum(map(len, [*starts, *completion_ids])))
        return [reward(str(ids)) for ids in completion_ids]

    prompts = [
        [
            {"role": "system", "content": workload.system(task)},
            {"role": "user", "content": workload.observation(task, 0)},
        ]
        for task in range(steps * workload.tasks)
    ]
    on_gpu, stopwatch = torch.cuda.is_available(), Stopwatch()
    adapter = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear")
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder,
            max_steps=steps,
            learning_rate=LEARNING_RATE,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=workload.tasks * workload.group_size // micro_batch,
            num_generations=workload.group_size,
            max_completion_length=workload.reply_tokens,
            generation_kwargs={"eos_token_id": NO_TOKEN},
            model_init_kwargs=None if adapted_model else {"dtype": getattr(torch, dtype)},
            bf16=dtype == "bfloat16",
            use_transformers_continuous_batching=continuous_batching,
            transformers_continuous_batching_config=None if on_gpu else CPU_BATCHING,
            use_cpu=not on_gpu,
            beta=0.0,
            gradient_checkpointing=False,
            pad_to_multiple_of=None,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model=adapted_model or MODEL,
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            reward_funcs=rewards,
            peft_config=None if adapted_model else adapter,
            rollout_func=(lambda *given: play_turns(workload, *given)) if workload.turns > 1 else None,
            callbacks=[stopwatch],
        )
        trainer.eos_token_ids = [NO_TOKEN]  # or it cuts a reply at the tokenizer's own, after generating it
        trainer.train()
    return {"seconds": stopwatch.seconds, "tokens": tokens[-1]}
