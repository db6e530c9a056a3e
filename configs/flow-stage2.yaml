# DCEIFlow, stage 2: go on from flow-stage1 with everything thawed. Pass --train_data.root and --val_data.root.
task: {class_path: accel_train.recipes.flow.DCEIFlow, init_args: {iterations: 6, bidirectional: true}}
train_data:
  class_path: accel_train.recipes.flow.FlyingChairs2
  init_args: {split: train, crop: [368, 496], augment: true}
val_data: {class_path: accel_train.recipes.flow.FlyingChairs2, init_args: {split: val}}
run_dir: runs/flow-stage2
load_weights: runs/flow-stage1
epochs: 100
batch_size: 4
workers: 8
lr: {class_path: OneCycle, init_args: {peak: 1e-4}}
schedules:
  beta1: {class_path: OneCycle, init_args: {peak: 0.85, start: 0.95, end: 0.95}}
weight_decay: 1e-4
weight_decay_scales: {"*": 1}
clip_norm: 1
eval_every: 5000
