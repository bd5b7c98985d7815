# Teaches a small chat model to turn a plant nursery's order notes into JSON. Run from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/demo
data:
  train: examples/demo/orders.jsonl
  eval: examples/demo/held_out.jsonl
train:
  eval_every: 15
optim:
  lr: 5e-4
