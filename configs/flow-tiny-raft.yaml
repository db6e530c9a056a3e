# Two-frame RAFT on generated scenes: too short to learn flow, but it gives the tiny stages weights to load.
task:
  class_path: accel_train.recipes.flow.RAFT
  init_args: {width: 0.25, levels: 2, radius: 2, iterations: 2}
train_data:
  class_path: accel_train.recipes.flow.MovingLayers
  init_args: {count: 100000, size: [48, 48], seed: 0, events: false}
val_data:
  class_path: accel_train.recipes.flow.MovingLayers
  init_args: {count: 128, size: [48, 48], seed: 1, events: false}
run_dir: runs/flow-tiny-raft
steps: 600
batch_size: 4
lr: {class_path: OneCycle, init_args: {peak: 8e-4, warmup_fraction: 0.05}}
schedules:
  beta1: {class_path: OneCycle, init_args: {peak: 0.85, start: 0.95, end: 0.95, warmup_fraction: 0.05}}
weight_decay: 1e-4
weight_decay_scales: {"*": 1}
clip_norm: 1
