# Long reasoning on a 4-bit model. Needs the qlora extra, and your own files with the columns question and answer.
seed_everything: 0
model:
  model: Qwen/Qwen3-8B
  model_kwargs:
    quantization_config: {load_in_4bit: true, bnb_4bit_quant_type: nf4, bnb_4bit_compute_dtype: bfloat16}
  rewards:
    - lightning_grpo.rewards.MathEquivalence
    - lightning_grpo.rewards.ReasoningFormat
    - class_path: lightning_grpo.rewards.LengthPenalty
      init_args: {soft_limit: 24000, hard_limit: 30000}
  reward_weights: [1.0, 0.2, 0.5]
  lora: {r: 16}
  sampling: {num_generations: 8, max_new_tokens: 30000}
  learning_rate: 1e-5
data: {train: train.jsonl, val: test.jsonl, prompt_column: question, batch_size: 2}
trainer:
  devices: 1
  max_steps: 200
  val_check_interval: 50
  check_val_every_n_epoch: null
