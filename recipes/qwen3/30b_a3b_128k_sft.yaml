# LoRA SFT of Qwen3-30B-A3B on NVIDIA's coding-agent traces of up to 128k tokens, on one node of 8 H100s.
# Needs the data extra.
#   graftwork plan recipes/qwen3/30b_a3b_128k_sft.yaml --card h100
#
# The 2507 release has a context of 262,144 tokens, with no RoPE scaling. Qwen/Qwen3-30B-A3B reaches 128k only with
# YaRN: see docs/plan.md#long-rows.
model: Qwen/Qwen3-30B-A3B-Instruct-2507
output: runs/qwen3-30b-a3b-128k-sft

# The 8 ranks split each row. A rank has 16,384 of its tokens, and attends over all of them with 4 of the 32 heads.
# On more nodes, add parallel.dp.
parallel:
  cp: 8
  ep: 8 # expert parallelism over the same 8 ranks: a rank stores 16 of a layer's 128 experts

lora:
  rank: 32
  alpha: 32
  moe_rank_scaling: true # 8 experts are active per token, so an expert's LoRA rank is 32 / 8 = 4

data: # the assistant's turns and tool calls are trained, and the tools' results are context
  train: nvidia/Nemotron-SWE-v1@r2e_gym
  max_rows: 4096
  holdout: 32
  max_length: 131072
  overflow: drop # a truncated trace would lack its solution

train:
  epochs: 1
  batch_size: 16

optim:
  lr: 2.0e-4

report:
  answers: 0 # the summary would otherwise sample the last turn of whole traces
