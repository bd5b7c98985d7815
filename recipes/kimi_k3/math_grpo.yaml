# LoRA GRPO of Kimi K3 on DAPO's math problems, on 128 GPUs: 16 nodes of 8 H100s. Start it with torchrun
# (docs/clusters.md). Needs the kimi and data extras; fla-core makes delta attention faster.
# Try grpo_smoke.yaml on one node first.
#   graftwork plan recipes/kimi_k3/math_grpo.yaml --card h100
model: moonshotai/Kimi-K3
algorithm: grpo
output: runs/kimi-k3-math-grpo
dtype: bfloat16

# 128 ranks = 8 pipeline stages x 8 data-parallel replicas x 2 ranks that split each row. To sample, a stage's 16
# ranks are all replicas. There is no FSDP, which would all-gather the weights again for every sampled token.
parallel:
  pp: 8
  dp: 8
  cp: 2
  ep: 16 # over a stage's same 16 ranks: a rank stores 56 of a layer's 896 experts, still quantized in MXFP4
  timeout: 7200

lora:
  rank: 32
  alpha: 32
  moe_rank_scaling: true # 16 experts are active per token, so an expert's LoRA rank is 32 / 16 = 2

data:
  train: open-r1/DAPO-Math-17k-Processed:en@train
  holdout: 128
  prompt: prompt
  completion: solution
  max_length: 1024 # longer problems are left out
  template_args:
    thinking_effort: low

rl:
  reward: number # 1 if the completion's final number equals the answer, and otherwise 0

sampling:
  n: 8
  max_new_tokens: 8192

train:
  steps: 100
  batch_size: 64
  eval_every: 20
  save_every: 20

optim:
  lr: 1.0e-5
  schedule: constant
