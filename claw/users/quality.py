"""Whether replies are still good, by two models that take no part in training."""

from typing import Any

import torch
import transformers

from claw.config.chat import ScriptedUserConfig
from claw.model.loading import explained
from claw.records import Metrics
from claw.rewards.text import is_degenerate

MAX_TOKENS = 256


class Quality:
    def __init__(self, config: ScriptedUserConfig) -> None:
        self._embedder = _load(config.relevance_model, transformers.AutoModel)
        self._reader = _load(config.fluency_model, transformers.AutoModelForCausalLM)

    @torch.no_grad()
    def of(self, prompt: str, reply: str) -> Metrics:
        measures = {"words": float(len(reply.split())), "degenerate": float(is_degenerate(reply))}
        if self._embedder:
            measures["relevance"] = torch.cosine_similarity(self._embed(prompt), self._embed(reply)).item()
        if self._reader and reply.strip():
            measures["fluency"] = self._logprob(reply)
        return measures

    def _embed(self, text: str) -> torch.Tensor:
        tokenizer, model = self._embedder
        return model(**tokenizer(text, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"))[0].mean(1)

    def _logprob(self, text: str) -> float:
        """The mean for a token."""
        tokenizer, model = self._reader
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)[:MAX_TOKENS]]])
        return -torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]).item()


def _load(path: str | None, kind: Any) -> Any:
    if path is None:
        return None
    with explained(path):
        return transformers.AutoTokenizer.from_pretrained(path), kind.from_pretrained(path).eval()
