# Expert LoRA on Kimi K3 and HellaSwag, on 128 GPUs: 32 nodes of 4 GB200s. Start it with torchrun (docs/clusters.md).
# Needs the kimi and data extras and DeepEP's hybrid-ep branch; fla-core makes delta attention faster.
#   graftwork plan recipes/kimi_k3/hellaswag_lora.yaml --card gb200
model: moonshotai/Kimi-K3
output: runs/kimi-k3-hellaswag-lora
dtype: bfloat16
seed: 1234

# 128 ranks = 4 pipeline stages x 32 data-parallel replicas. A stage has 22 to 24 of the 93 layers. It sends the
# next stage the residual stream, and the earlier values of it that attention residuals read.
parallel:
  pp: 4
  dp: 32
  ep: 32 # over a stage's same 32 ranks: a rank stores 28 of a layer's 896 experts, still quantized in MXFP4
  fsdp: true # shards the stage's other weights over the same 32 ranks
  reshard_after_forward: true # frees a layer's weights after its forward pass, and all-gathers them again for backward
  timeout: 7200

moe:
  dispatcher: hybridep # without DeepEP, use all_to_all
  experts: torch_mm

lora:
  targets: "*" # every linear layer and the LM head: 3,242,892,288 parameters
  rank: 32
  alpha: 32
  moe_rank_scaling: true # 16 experts are active per token, so an expert's LoRA rank is 32 / 16 = 2, at scale 16

data: # only the correct ending counts in the loss
  train: Rowan/hellaswag@train[:25600]
  eval: Rowan/hellaswag@validation[:256]

train:
  steps: 100
  batch_size: 256 # 8 rows per replica, packed into at least one micro-batch per stage
  recompute: selective
  eval_every: 100
  save_every: 0 # saves only after the last step, and then gathers the adapter into one safetensors file

optim:
  lr: 1.0e-4
  betas: [0.9, 0.95]
  schedule: constant
  warmup_steps: 0
  clip: 1.0
