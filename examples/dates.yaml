# A task on which the model scores nothing at first: a few worked examples, and then GRPO. dates.py writes the data.
# From the repository's root: lightning-grpo fit --config examples/dates.yaml
seed_everything: 0
ckpt_path: last
model:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  rewards: [examples.dates.exact]
  lora: {r: 16}
  sampling: {num_generations: 8, max_new_tokens: 12}
  val_sampling: {num_generations: 1, temperature: 0}
  learning_rate: 3e-4
data:
  train: examples/dates/prompts.csv
  prompt_template: "Write {date} as YYYY-MM-DD."
  val_size: 128
  batch_size: 6
  val_batch_size: 128
warm_start:
  train: examples/dates/worked.csv
  reply_column: answer
  max_epochs: 2
trainer:
  default_root_dir: runs/dates
  max_steps: 30
  val_check_interval: 10
  check_val_every_n_epoch: null
