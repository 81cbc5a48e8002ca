"""The message that a chat server prints when it is ready, which shows how to connect a client."""

import json

from claw.policy.policy import Policy
from claw.services.http.access import api_key
from claw.services.service import KEY_VARIABLE

OPENCLAW_PROMPT_TOKENS = 15_000


def text(url: str, policy: Policy, max_tokens: int) -> str:
    locked, context = api_key() is not None, policy.context_tokens
    model = {"id": "policy", "name": "claw", "reasoning": False, "input": ["text"]}
    provider = {
        "baseUrl": f"{url}/v1",
        "apiKey": f"${{{KEY_VARIABLE}}}" if locked else "unused",
        "api": "openai-completions",
        "models": [model | {"contextWindow": context, "maxTokens": min(max_tokens, context - 1)}],
    }
    agents = {"defaults": {"model": {"primary": "claw/policy"}}}
    settings = {"agents": agents, "models": {"providers": {"claw": provider}}}
    too_short = f"\nIts prompt needs about {OPENCLAW_PROMPT_TOKENS} tokens, and this context holds {context}."
    return f"""
Ready. Chat, and watch it learn, at {url}/

With the OpenAI SDK:
    {"import os; " * locked}from openai import OpenAI
    client = OpenAI(base_url="{url}/v1", api_key={f'os.environ["{KEY_VARIABLE}"]' if locked else '"unused"'})
    answer = client.chat.completions.create(model="policy", messages=[dict(role="user", content="Hello")])
    print(answer.choices[0].message.content)

With OpenClaw, in ~/.openclaw/openclaw.json:{too_short * (context <= OPENCLAW_PROMPT_TOKENS)}
    {json.dumps(settings)}
"""
