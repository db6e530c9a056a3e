# DUSt3R at 224 px with the linear head as published, for Co3D on GPUs. Pass --train_data.root and --val_data.root.
# The paper starts from CroCo v2: --load_weights "{path: CroCo_V2.pth, strict: false}"
task:
  class_path: accel_train.recipes.pointmap.DUSt3R
  init_args: {patch_size: 16, encoder: [1024, 24, 16], decoder: [768, 12, 12], swap: true, image_size: [224, 224]}
train_data:
  class_path: accel_train.recipes.pointmap.Co3D
  init_args: {split: train, size: [224, 224], mask_background: 0.5, zoom: 1.07, color_jitter: 0.3}
val_data: {class_path: accel_train.recipes.pointmap.Co3D, init_args: {split: test, size: [224, 224]}}
run_dir: runs/pointmap-224
epochs: 100
batch_size: 128
micro_batch_size: 16
precision: bf16
compile: true
workers: 8
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.95]}}
lr: {class_path: Cosine, init_args: {start: 1e-4, end: 1e-6, warmup_epochs: 10}}
weight_decay: 0.05
freeze: [mask] # mask_token is unused, and DDP would wait for its gradient at every step
eval_every: 5000
