# Train on GPU 0 and generate on GPU 1. First start the server, whose routes have no authentication:
#   CUDA_VISIBLE_DEVICES=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve Qwen/Qwen3-0.6B --host 127.0.0.1 \
#     --generation-config vllm --logprobs-mode processed_logprobs --enable-lora --max-lora-rank 16
seed_everything: 0
model:
  model: Qwen/Qwen3-0.6B
  rewards: [lightning_grpo.rewards.MathEquivalence]
  lora: {r: 16}
  sampling: {num_generations: 8, max_new_tokens: 2048}
  rollout:
    class_path: lightning_grpo.rollout.VLLMServerRollout
    init_args: {url: "http://127.0.0.1:8000"}
  max_staleness: 1  # the server generates while the trainer updates
  learning_rate: 2e-5
data: {train: openai/gsm8k, dataset_kwargs: {name: main}, prompt_column: question, batch_size: 32}
trainer:
  devices: 1
  max_steps: 200
