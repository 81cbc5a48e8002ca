defaults:
  - default

app_name: claw
template: |
  claw trains language-model agents from what happened next.

  Examples
    python -m claw.run method=combine env=sokoban
    python -m claw.run method=rl seed=1 steps=200 train.lr=3e-4
    python -m claw.run env.view=grid model=smollm2_360m
    python -m claw.run method=combine env=chat (serve a model, and learn from its conversations)
    python -m claw.run env=qa env.tasks=questions.csv
    python -m claw.run method=sft env=none method.demonstrations=chats.jsonl
    python -m claw.run env=agent env.command="python agent.py" env.tasks=tasks.jsonl
    python -m claw.run engine=vllm model.path=NAME_OR_FOLDER
    python -m claw.run -m method=rl,opd,combine seed=0,1,2
    python -m claw.run run_dir=runs/mine       (the same command again resumes it)

  Choose with group=option
  $APP_CONFIG_GROUPS

  Change with key=value (docs/reference.md explains each; --hydra-help has Hydra's own flags)
  $CONFIG
