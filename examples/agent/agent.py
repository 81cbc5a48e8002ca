"""Routes a request to one of three desks. It knows nothing of claw.

python -m claw.run env=agent env.command="python agent.py" env.tasks=tasks.jsonl
"""

import json
import re
import sys

from openai import OpenAI

client = OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY
task = json.load(sys.stdin)
messages = [
    {"role": "system", "content": "Name the desk for this request: billing, shipping or technical."},
    {"role": "user", "content": task["request"]},
]
for _ in range(2):
    reply = client.chat.completions.create(model="policy", messages=messages, max_tokens=8).choices[0].message.content
    if desk := re.search("billing|shipping|technical", reply.lower()):
        break
    messages += [
        {"role": "assistant", "content": reply},
        {"role": "user", "content": "That is no desk. Is it billing, shipping or technical?"},
    ]

right = desk is not None and desk[0] == task["desk"]
print(json.dumps({"reward": float(right), "hint": f'Reply with only "{task["desk"]}".'}))
