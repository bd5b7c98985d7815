# LoRA GSPO of Qwen3-30B-A3B on OpenAI's GSM8K, on four GPUs. Needs the data extra.
#   graftwork plan recipes/qwen3/30b_a3b_gspo.yaml --card h100
model: Qwen/Qwen3-30B-A3B
algorithm: gspo
output: runs/qwen3-30b-a3b-gsm8k-gspo

# 4 ranks = 2 tensor ranks x 2 data replicas. Each pair splits the heads and the vocabulary.
parallel:
  tp: 2
  dp: 2
  ep: 4 # reuses all four: each holds 32 of a layer's 128 experts whole

lora:
  rank: 32
  alpha: 32
  moe_rank_scaling: true # 8 experts are active, so each gets rank 4

data:
  train: openai/gsm8k:main@train
  eval: openai/gsm8k:main@test[:256]
  prompt: question
  completion: answer
  template_args:
    enable_thinking: false

rl:
  reward: number # 1 if the completion's number is the answer's
  minibatches: 4 # updates after the first are off-policy, and are what GSPO's sequence ratio clips

sampling:
  n: 8
  max_new_tokens: 512
  cache_gib: 8

train:
  steps: 200
  batch_size: 32
  eval_every: 50

optim:
  lr: 1.0e-5
  schedule: constant
