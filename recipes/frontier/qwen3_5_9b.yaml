# LoRA SFT of Qwen3.5-9B's text model on OpenAI's GSM8K, on one GPU. Needs the data extra.
# The vision tower is not loaded.
#   graftwork plan recipes/frontier/qwen3_5_9b.yaml --card h100
model: Qwen/Qwen3.5-9B
output: runs/qwen3-5-9b-gsm8k-sft

lora:
  rank: 32
  alpha: 32

data:
  train: openai/gsm8k:main@train
  eval: openai/gsm8k:main@test[:256]
  prompt: question
  completion: answer
  template_args:
    enable_thinking: false

train:
  epochs: 1
  batch_size: 32

optim:
  lr: 2.0e-4
