"""Finds the order that a customer writes about. It knows nothing of claw. docs/agents.md has the command."""

import json
import re
import sys

from openai import OpenAI

client = OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY
task = json.load(sys.stdin)
messages = [
    {"role": "system", "content": "You look up orders."},
    {"role": "user", "content": f"{task['message']}\nGive only the order number."},
]
reply = client.chat.completions.create(model="policy", messages=messages, max_tokens=8).choices[0].message.content
print(float(re.findall(r"\d+", reply) == [task["order"]]))
