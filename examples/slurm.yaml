# LoRA with DDP on 2 nodes of 8 GPUs. A job that is submitted again goes on from its last checkpoint.
#   #SBATCH --nodes=2 --ntasks-per-node=8 --gres=gpu:8
#   srun lightning-grpo fit --config examples/slurm.yaml --ckpt_path last
seed_everything: 0
model:
  model: Qwen/Qwen3-8B
  rewards: [lightning_grpo.rewards.MathEquivalence]
  lora: {r: 32}
  sampling: {num_generations: 8, max_new_tokens: 4096}
  learning_rate: 1e-5
data: {train: openai/gsm8k, dataset_kwargs: {name: main}, prompt_column: question, batch_size: 4}
trainer:
  num_nodes: 2
  devices: 8
  strategy: ddp
  max_steps: 500
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: checkpoints, every_n_train_steps: 10, save_last: true}
