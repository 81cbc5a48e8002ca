# A reward model behind POST /score_batch scores each episode. See docs/rewards.md.
_target_: claw.rewards.agentrm.AgentRm
url: null  # with no model either: RM_API_URL, or http://127.0.0.1:28080
model: null  # a sequence classifier, for which the run starts a server
in_process: false
device: null
max_length: 8192
batch_size: 32
parallel: 8
timeout_s: 300
retries: 2
