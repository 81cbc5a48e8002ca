defaults:
  - override /env: scripted_user
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: With combine, a user's words alone take list-free first replies from at most 0.4 to at least 0.8 in 160 conversations.

steps: 10
eval:
  episodes: 32

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: combine,rl,opd
