import json
import os
import sys
import urllib.request

body = json.dumps({"messages": [{"role": "user", "content": json.load(sys.stdin)["question"]}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
print(1)
