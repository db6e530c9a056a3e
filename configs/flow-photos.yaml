# Flow from two images, on scenes cut from the images in photos/train and photos/val: about 18 minutes on one core.
task:
  class_path: accel_train.recipes.flow.RAFT
  init_args: {width: 0.1875, levels: 1, radius: 2, iterations: 6, matching_weight: 0.25, lucas_kanade: true}
train_data:
  class_path: accel_train.recipes.flow.MovingLayers
  init_args: {count: 100000, size: [64, 64], motion: 10, events: false, seed: 0, textures: photos/train}
val_data:
  class_path: accel_train.recipes.flow.MovingLayers
  init_args: {count: 64, size: [96, 128], motion: 10, events: false, seed: 1, textures: photos/val}
run_dir: runs/flow-photos
steps: 7000
batch_size: 4
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.95], fused: true}}
lr: {class_path: Linear, init_args: {start: 2e-3, warmup_fraction: 0.02, decay_fraction: 0.7}}
weight_decay: 1e-4
weight_decay_scales: {"*": 1}
clip_norm: 1
eval_every: 1750
