# LoRA SFT of Kimi K2.5's text model on OpenAI's GSM8K. Needs the data extra and the kimi extra.
#   graftwork plan recipes/frontier/kimi_k25.yaml --card h100
model: moonshotai/Kimi-K2.5
output: runs/kimi-k25-gsm8k-sft

# 32 ranks = 4 stages x 8 data replicas. A stage fits one node, so experts are dispatched within it. They stay in INT4.
parallel:
  pp: 4
  dp: 8
  ep: 8

lora:
  rank: 32
  alpha: 32
  moe_rank_scaling: true # 8 experts are active, so each gets rank 4

data:
  train: openai/gsm8k:main@train
  eval: openai/gsm8k:main@test[:256]
  prompt: question
  completion: answer

train:
  epochs: 1
  batch_size: 128
  recompute: selective # the first stage holds a micro-batch for each stage

optim:
  lr: 2.0e-4
