# Full fine-tuning of Kimi K3 on HellaSwag, on 256 GPUs: 64 nodes of 4 GB200s. Start it with torchrun (docs/clusters.md).
# Needs the kimi and data extras and DeepEP's hybrid-ep branch; fla-core makes delta attention faster.
#   graftwork plan recipes/kimi_k3/hellaswag_full.yaml --card gb200
model: moonshotai/Kimi-K3
output: runs/kimi-k3-hellaswag-full
tuning: full # the MXFP4 experts are dequantized as they load
dtype: bfloat16
seed: 1234

# 256 ranks = 8 pipeline stages x 32 data-parallel replicas. A stage has 10 to 12 of the 93 layers. It sends the
# next stage the residual stream, and the earlier values of it that attention residuals read.
parallel:
  pp: 8
  dp: 32
  ep: 32 # over a stage's same 32 ranks: a rank stores 28 of a layer's 896 experts, with their optimizer state
  fsdp: true # shards the stage's other weights, gradients and optimizer state over the same 32 ranks
  reshard_after_forward: true # frees a layer's weights after its forward pass, and all-gathers them again for backward
  timeout: 7200

moe:
  dispatcher: hybridep # without DeepEP, use all_to_all
  experts: torch_mm

data: # only the correct ending counts in the loss
  train: Rowan/hellaswag@train[:25600]
  eval: Rowan/hellaswag@validation[:256]
  max_length: 512 # far above these rows. HybridEP sizes its buffer by it, and the card is nearly full

train:
  steps: 100
  batch_size: 256 # 8 rows per replica: one for each of the 8 micro-batches that fill the pipeline
  recompute: full
  eval_every: 100
  save_every: 0 # saves only after the last step

optim:
  lr: 1.0e-5
  betas: [0.9, 0.95]
  schedule: constant
  warmup_steps: 0
  clip: 1.0
