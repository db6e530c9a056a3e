# DUSt3R at 512 px with the linear head as published, for Co3D on GPUs. Pass --train_data.root and --val_data.root.
# The paper starts from the 224 px stage: --load_weights runs/pointmap-224
task:
  class_path: accel_train.recipes.pointmap.DUSt3R
  init_args: {patch_size: 16, encoder: [1024, 24, 16], decoder: [768, 12, 12], swap: true, image_size: [384, 512]}
train_data:
  class_path: accel_train.recipes.pointmap.Co3D
  init_args: {split: train, size: [384, 512], mask_background: 0.5, zoom: 1.07, color_jitter: 0.3}
val_data: {class_path: accel_train.recipes.pointmap.Co3D, init_args: {split: test, size: [384, 512]}}
run_dir: runs/pointmap-512
epochs: 100
batch_size: 64
micro_batch_size: 4
precision: bf16
compile: true
workers: 8
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.95]}}
lr: {class_path: Cosine, init_args: {start: 1e-4, end: 1e-6, warmup_epochs: 20}}
weight_decay: 0.05
eval_every: 5000
