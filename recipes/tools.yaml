# RL with tools, in an environment written for TRL: the model learns to look up a price or a stock, and to report it.
# Run from the repository's root. SmolLM2's own template has no place for tools, and chatml has.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
output: runs/nursery
data:
  train: examples/nursery/train.jsonl
  eval: examples/nursery/held_out.jsonl
  template: chatml
train:
  steps: 10
  batch_size: 4
optim:
  lr: 3e-4
sampling:
  max_new_tokens: 40
rl:
  environment: examples/nursery/environment.py:Nursery
  reward: examples/nursery/environment.py:right_number
  max_turns: 2
