# Three steps of LoRA GRPO on a four-layer Kimi K3, on 8 ranks. It uses every kind of layer and of parallelism that
# math_grpo.yaml does. Needs the kimi extra. Run from the repository's root.
#
# On a node of 8 GPUs, with the released model's first four layers:
#   python benchmarks/k3_four_layers.py runs/kimi-k3-four-layers
#   graftwork train recipes/kimi_k3/grpo_smoke.yaml
# On a CPU, with a tiny random model:
#   python benchmarks/k3_four_layers.py runs/kimi-k3-tiny --random
#   graftwork train recipes/kimi_k3/grpo_smoke.yaml model=runs/kimi-k3-tiny device=cpu dtype=float32
model: runs/kimi-k3-four-layers
algorithm: grpo
output: runs/kimi-k3-grpo-smoke

# 8 ranks = 2 pipeline stages x 2 data-parallel replicas x 2 ranks that split each row.
parallel:
  pp: 2
  dp: 2
  cp: 2
  ep: 4 # over a stage's same 4 ranks

lora:
  rank: 32
  alpha: 32
  moe_rank_scaling: true

data:
  train: examples/ages/train.jsonl
  template_args:
    thinking: false

rl:
  reward: examples/kimi_k3/reward.py:even_tokens

sampling:
  n: 4
  max_new_tokens: 16

train:
  steps: 3
  batch_size: 4

optim:
  lr: 1.0e-3
  schedule: constant
  warmup_steps: 0
