# Two sources, two held-out sets, a warm-up and the best step exported. The same command goes on after a kill.
# From the repository's root: lightning-grpo fit --config examples/two_tasks.yaml
seed_everything: 0
ckpt_path: last
model:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  rewards:
    - examples.arithmetic.correct
    - class_path: lightning_grpo.rewards.LengthPenalty
      init_args: {soft_limit: 12, hard_limit: 15}
  reward_weights: [1.0, 0.2]
  lora: {r: 16}
  sampling: {num_generations: 8, max_new_tokens: 15}
  val_sampling: {num_generations: 4}
  learning_rate: 4e-4
  lr_scheduler_type: cosine
  warmup_steps: 3
data:
  train: {sums: examples/two_tasks/sums.csv, products: examples/two_tasks/products.csv}
  train_weights: {sums: 1, products: 3}
  val: {sums: examples/two_tasks/sums_held_out.csv, products: examples/two_tasks/products_held_out.csv}
  batch_size: 4
  val_batch_size: 24
trainer:
  default_root_dir: runs/two_tasks
  max_steps: 20
  val_check_interval: 5
  check_val_every_n_epoch: null
  callbacks:
    - class_path: lightning_grpo.callbacks.CompletionLogger
    - class_path: lightning_grpo.callbacks.ExportModel
      init_args: {monitor: val/reward}
