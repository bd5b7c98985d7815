# Expert LoRA on Kimi K3 and HellaSwag, on one node of 8 H100s. Needs the kimi and data extras.
# The experts stay in MXFP4, and stream from host memory as far as it has room, and otherwise from the checkpoint's
# files. Put those on local NVMe disks.
#   graftwork plan recipes/offload/kimi_k3_one_node.yaml --card h100
model: moonshotai/Kimi-K3
output: runs/kimi-k3-one-node

parallel:
  tp: 8 # a rank has an eighth of the attention heads, the shared experts and the vocabulary
  ep: 8 # and reads only its own 112 of a layer's 896 experts
  timeout: 7200

lora:
  rank: 32
  alpha: 32
  moe_rank_scaling: true # 16 experts are active per token, so an expert's LoRA rank is 32 / 16 = 2

data: # only the correct ending counts in the loss
  train: Rowan/hellaswag@train[:25600]
  eval: Rowan/hellaswag@validation[:256]
  max_length: 256

train:
  steps: 25
  batch_size: 1024 # a step reads the weights twice however many rows it has, so large batches cost least

optim:
  lr: 1.0e-4
