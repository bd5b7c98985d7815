# RL against a reward model: a classifier of sentiment teaches the model to write positive reviews, and a rule of half
# the weight keeps them to a whole sentence about their subject. Run from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo
output: runs/judge
data:
  train: examples/judge/rows.jsonl
  holdout: 64
  template: examples/ages/chatml.jinja
train:
  steps: 12
  batch_size: 4
optim:
  lr: 3e-4
sampling:
  n: 8
  max_new_tokens: 32
rl:
  reward:
    - distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE
    - examples/judge/rules.py:one_sentence_on_topic
  reward_weights: [1, 0.5]
