# LoRA SFT of Qwen3-235B-A22B on one H100, from its FP8 checkpoint. Needs the data extra.
# The weights take 227 GiB. With 300 GiB of free host memory every weight waits there, and with less the rest
# is read from disk.
#   graftwork plan recipes/offload/qwen3_235b_a22b_h100.yaml --card h100
model: Qwen/Qwen3-235B-A22B-FP8
output: runs/qwen3-235b-a22b-offload

lora:
  rank: 16
  moe_rank_scaling: true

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
