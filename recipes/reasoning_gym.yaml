# RL with no data file: reasoning-gym makes up sums such as "7 - 4 =", and grades the answers. It needs the
# `environments` extra.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
output: runs/reasoning-gym
data:
  holdout: 128
train:
  steps: 16
  batch_size: 4
optim:
  lr: 3e-4
sampling:
  max_new_tokens: 12
rl:
  environment: reasoning-gym:chain_sum:max_terms=2:max_digits=2:instruction=Reply with the number alone.
