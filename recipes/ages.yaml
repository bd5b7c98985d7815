# Teaches a small chat model, by reward alone, to answer "Tom is 23. Ann is 45. How old is Ann?".
# Run from the repository's root. Add algorithm=gspo for GSPO.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
output: runs/ages
data:
  train: examples/ages/train.jsonl
  eval: examples/ages/held_out.jsonl
  template: examples/ages/chatml.jinja
train:
  steps: 20
  batch_size: 4
optim:
  lr: 3e-4
sampling:
  n: 8
  max_new_tokens: 8
rl:
  reward: examples/ages/reward.py:right_age
