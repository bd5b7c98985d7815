# Distills SmolLM2-360M into SmolLM2-135M on the student's own samples, with prompts and no answers or rewards.
# Run from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: distill
output: runs/distill
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: examples/ages/train.jsonl
  eval: examples/ages/held_out.jsonl
  max_rows: 32
  template: examples/ages/chatml.jinja
train:
  steps: 16
  batch_size: 2
optim:
  lr: 3e-4
sampling:
  n: 4
  max_new_tokens: 16
