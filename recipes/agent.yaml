# RL on an agent that is written with openai-agents: the model learns to look a fruit up and to report the result.
# It needs `pip install '.[serve]' openai-agents`. Run from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
output: runs/agent
data:
  train: examples/agent/train.jsonl
  eval: examples/agent/held_out.jsonl
  template: chatml  # SmolLM2's own template has no place for tools
train:
  steps: 8
  batch_size: 4
optim:
  lr: 5e-4
sampling:
  n: 4
  max_new_tokens: 32
rl:
  agent: examples/agent/clerk.py:serve_customer
  max_turns: 2
