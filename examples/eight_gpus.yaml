# Full fine-tuning, sharded over 8 GPUs with FSDP2. If the model fits one GPU, `strategy: ddp` is faster.
seed_everything: 0
model:
  model: Qwen/Qwen3-8B
  rewards: [lightning_grpo.rewards.MathEquivalence]
  sampling: {num_generations: 8, max_new_tokens: 4096}
  learning_rate: 1e-6
data: {train: openai/gsm8k, dataset_kwargs: {name: main}, prompt_column: question, batch_size: 8}
trainer:
  devices: 8
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
    init_args: {data_parallel_size: 8, tensor_parallel_size: 1}
  max_steps: 500
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {every_n_train_steps: 25}
