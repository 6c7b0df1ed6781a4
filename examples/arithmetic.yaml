# The job of arithmetic.py. From the repository's root: lightning-grpo fit --config examples/arithmetic.yaml
seed_everything: 0
model:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  rewards: [examples.arithmetic.correct]
  lora: {r: 16, target_modules: all-linear}
  sampling: {num_generations: 8, max_new_tokens: 15}
  learning_rate: 3e-4
data:
  train: examples/arithmetic.jsonl
  val_size: 24
  batch_size: 4
  val_batch_size: 24
trainer:
  max_steps: 30
  gradient_clip_val: 1.0
  check_val_every_n_epoch: null
  val_check_interval: 15
  callbacks:
    - class_path: lightning_grpo.callbacks.CompletionLogger
