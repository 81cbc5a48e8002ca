"""An OpenAI-compatible judge that goes by two words. usage: python -m faults.judge PORT"""

import sys

from flask import Flask, request
from waitress import serve

app = Flask(__name__)


@app.post("/v1/chat/completions")
def rule() -> dict[str, object]:
    pleased = "thanks" in request.json["messages"][-1]["content"].rpartition("<came_back")[2]
    return {"choices": [{"message": {"content": r"\boxed{1}" if pleased else r"<hint>Go left.</hint> \boxed{-1}"}}]}


serve(app, host="127.0.0.1", port=int(sys.argv[1]), _quiet=True)
