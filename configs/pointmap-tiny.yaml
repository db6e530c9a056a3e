# DUSt3R on generated rooms: a few minutes on a CPU, with no download.
task:
  class_path: accel_train.recipes.pointmap.DUSt3R
  init_args: {patch_size: 8, encoder: [64, 2, 4], decoder: [48, 2, 4], image_size: [32, 48]}
train_data: {class_path: accel_train.recipes.pointmap.Rooms, init_args: {count: 100000, portrait: 0.2, seed: 0}}
val_data: {class_path: accel_train.recipes.pointmap.Rooms, init_args: {count: 256, portrait: 0.2, seed: 1}}
run_dir: runs/pointmap-tiny
steps: 1200
batch_size: 8
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.95]}}
lr: {class_path: Cosine, init_args: {start: 3e-3, end: 1e-5, warmup_fraction: 0.05}}
weight_decay: 0.05
freeze: [mask] # mask_token is unused, and DDP would wait for its gradient at every step
eval_every: 400
