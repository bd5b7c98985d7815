# LoRA SFT of Qwen3-30B-A3B in bf16 on one 16 GB card. Needs the data extra.
# The weights take 57 GiB. They stream from host memory as far as it has room, and otherwise from the checkpoint's files.
#   graftwork plan recipes/offload/qwen3_30b_a3b_16gb.yaml --card 15
model: Qwen/Qwen3-30B-A3B
output: runs/qwen3-30b-a3b-offload
# quantize: mxfp4 # reads a quarter of the bytes, at some cost in quality

lora:
  rank: 16
  moe_rank_scaling: true # without it, the experts' adapters take 9.4 GiB with their gradients and moments, on the host

data:
  train: openai/gsm8k:main@train
  eval: openai/gsm8k:main@test[:256]
  prompt: question
  completion: answer
  max_length: 512
  template_args:
    enable_thinking: false

train:
  epochs: 1
  batch_size: 256 # a step reads the weights twice however many rows it has, so large batches cost least
