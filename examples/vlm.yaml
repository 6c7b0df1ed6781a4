# A vision-language model. Needs the vision extra. Rows look like
# {"prompt": "How many bars are there?", "image": "charts/1.png", "answer": "4"}
seed_everything: 0
model:
  model: Qwen/Qwen3-VL-2B-Instruct
  rewards: [lightning_grpo.rewards.MathEquivalence]
  lora: {r: 16}
  sampling: {num_generations: 8, max_new_tokens: 256}
  learning_rate: 2e-5
data: {train: train.jsonl, val_size: 0.05, batch_size: 8}
trainer:
  devices: 1
  max_steps: 200
  callbacks:
    - class_path: lightning_grpo.callbacks.VisionChunking
