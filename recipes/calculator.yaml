# Multi-turn RL: the model learns to call a calculator and to report its result. Run from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
output: runs/calculator
data:
  train: examples/calculator/rows.jsonl
  holdout: 64
train:
  steps: 12
  batch_size: 4
optim:
  lr: 3e-4
sampling:
  max_new_tokens: 16
rl:
  environment: examples/calculator/environment.py:Calculator
  max_turns: 2
