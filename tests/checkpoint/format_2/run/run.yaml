seed_everything: 0
ckpt_path: last
model:
  model: model
  rewards: [stopping.score]
  lora: {r: 2}
  loss: {loss_type: cispo}
  sampling: {num_generations: 3, max_new_tokens: 4}
data: {train: rows.jsonl, val_size: 2, batch_size: 2}
trainer: {max_steps: 6, accelerator: cpu, check_val_every_n_epoch: 9}
