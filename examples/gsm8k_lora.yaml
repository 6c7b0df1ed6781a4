# GSM8K with LoRA on one GPU.
seed_everything: 0
model:
  model: Qwen/Qwen3-0.6B
  rewards: [lightning_grpo.rewards.MathEquivalence]
  lora: {r: 16}
  loss: {epsilon_high: 0.28}
  sampling: {num_generations: 8, max_new_tokens: 512}
  val_sampling: {num_generations: 1, max_new_tokens: 512, temperature: 0}
  learning_rate: 2e-5
data:
  train: openai/gsm8k
  val: openai/gsm8k
  dataset_kwargs: {name: main}
  prompt_template: "{question}\nReason step by step, and put the result in \\boxed{}."
  chat_template_kwargs: {enable_thinking: false}
  batch_size: 16
  val_batch_size: 128
trainer:
  devices: 1
  max_steps: 300
  val_check_interval: 50
  callbacks:
    - class_path: lightning_grpo.callbacks.ExportModel
      init_args: {monitor: val/reward}
