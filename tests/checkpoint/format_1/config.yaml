# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning_grpo.callbacks.MemoryAutotune
    init_args:
      budget_gib: null
      headroom: 0.2
  - class_path: lightning_grpo.callbacks.CompletionLogger
    init_args:
      dirpath: null
      every_n_steps: 10
      terminal: true
      max_characters: 600
  - class_path: lightning_grpo.callbacks.ExportModel
    init_args:
      dirpath: null
      merge: false
      dtype: float32
      every_n_steps: null
  - class_path: lightning_grpo.callbacks.DtypeAlignment
    init_args:
      float32_head: false
  - class_path: lightning_grpo.callbacks.VisionChunking
    init_args:
      max_pixels: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  model: model
  rewards:
  - job.length
  - class_path: lightning_grpo.rewards.MathEquivalence
    init_args:
      column: answer
  - class_path: lightning_grpo.rewards.RegexMatch
    init_args:
      pattern: w1
      full: false
  reward_weights: null
  processor: null
  model_kwargs: null
  lora:
    r: 2
    target_modules:
    - q_proj
  loss:
    class_path: lightning_grpo.GRPOLoss
    init_args:
      loss_type: dapo
      beta: 0.1
      use_bias_correction_kl: true
      epsilon: 0.2
      epsilon_high: null
      delta: null
      importance_sampling_level: token
      scale_rewards: group
      mask_truncated_completions: false
      leave_one_out: false
      multi_objective_aggregation: sum_then_normalize
      entropy_coef: 0.0
      top_entropy_quantile: 1.0
      off_policy_mask_threshold: null
      sync_ref_model: false
      ref_model_mixup_alpha: 0.6
      ref_model_sync_steps: 512
      router_aux_loss_coef: 0.0
      sapo_temperature_pos: 1.0
      sapo_temperature_neg: 1.05
      vespo_k_pos: 2.0
      vespo_lambda_pos: 3.0
      vespo_k_neg: 3.0
      vespo_lambda_neg: 2.0
      vllm_importance_sampling_correction: true
      vllm_importance_sampling_mode: token_truncate
      vllm_importance_sampling_clip_max: 2.0
      vllm_importance_sampling_clip_min: null
  sampling:
    num_generations: 3
    max_new_tokens: 4
    temperature: 1.0
    top_p: 1.0
    top_k: 0
    min_p: null
    stop: null
    stop_token_ids: null
  rollout:
    class_path: lightning_grpo.rollout.TransformersRollout
    init_args:
      max_batch_size: 4
      decoder: auto
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      lr: 0.1
      momentum: 0.0
      dampening: 0.0
      weight_decay: 0.0
      nesterov: false
      maximize: false
      foreach: null
      differentiable: false
      fused: null
  scheduler:
    class_path: torch.optim.lr_scheduler.ExponentialLR
    init_args:
      gamma: 0.9
      last_epoch: -1
  learning_rate: null
  micro_batch_tokens: null
  num_iterations: 1
  steps_per_generation: 1
  dynamic_sampling_rounds: 0
  episodes:
    class_path: lightning_grpo.Episodes
    init_args:
      tools:
      - job.add
      environment: null
      max_turns: 8
      call_timeout: 60.0
      timeout: null
      concurrency: 16
      parse_calls: lightning_grpo.rollout.tools.parse_tool_calls
  val_sampling:
    num_generations: 8
    max_new_tokens: 3
    temperature: 0.0
    top_p: 1.0
    top_k: 0
    min_p: null
    stop: null
    stop_token_ids: null
  val_metrics: []
  train_vision: null
  memory:
    gradient_checkpointing: true
    offload_activations: null
    mlp_slice_tokens: null
    prefill_tokens: null
    head_tile: null
  paths:
    layout: shared
    head: auto
    compile_head: null
    compile_layers: false
  reward_concurrency: 32
  reward_timeout: 300.0
  seed: null
data:
  train: rows.jsonl
  val: null
  batch_size: 2
  shuffle: true
  prompt_column: prompt
  prompt_template: null
  system_prompt: null
  chat: false
  chat_template_kwargs: null
  max_prompt_length: null
  long_prompts: error
  val_size: 1
  val_batch_size: null
  train_split: train
  val_split: null
  dataset_kwargs: null
  encoding: null
  max_image_pixels: 40000000
  seed: null
ckpt_path: null
weights_only: null
