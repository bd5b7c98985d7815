# LoRA SFT of Inkling's text model on OpenAI's GSM8K. Needs the data extra.
#   graftwork plan recipes/frontier/inkling.yaml --card h100
model: thinkingmachines/Inkling
output: runs/inkling-gsm8k-sft

# 64 ranks = 8 stages x 8 data replicas. A stage fits one node, so experts are dispatched within it.
parallel:
  pp: 8
  dp: 8
  ep: 8

lora:
  rank: 32
  alpha: 32
  experts: shared_outer
  export: inkling # its native format, which holds only shared-outer experts, and is written at rank 64

data:
  train: openai/gsm8k:main@train
  eval: openai/gsm8k:main@test[:256]
  prompt: question
  completion: answer

train:
  epochs: 1
  batch_size: 256
  recompute: selective # the first stage holds a micro-batch for each stage

optim:
  lr: 2.0e-4
