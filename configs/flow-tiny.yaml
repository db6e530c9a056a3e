# Flow from an image and simulated events, on generated scenes: about 14 minutes on one core, with no download.
task:
  class_path: accel_train.recipes.flow.ReplayFlow
  init_args:
    width: 0.1875
    levels: 1
    radius: 0
    iterations: 5
    feature_weight: 0
    bidirectional: false
    event_norm: pixel
train_data: {class_path: accel_train.recipes.flow.MovingLayers, init_args: {count: 100000, size: [48, 48], seed: 0}}
val_data: {class_path: accel_train.recipes.flow.MovingLayers, init_args: {count: 128, size: [48, 48], seed: 1}}
run_dir: runs/flow-tiny
# A run this short learns no features that match, and the feature term only makes the image features constant.
# Leaving them as they start saves two of the four encoder passes their backward.
freeze: [fnet]
steps: 4500
batch_size: 8
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.95]}}
lr: {class_path: Linear, init_args: {start: 2e-3, warmup_fraction: 0.02, decay_fraction: 0.7}}
weight_decay: 1e-4
weight_decay_scales: {"*": 1}
clip_norm: 1
eval_every: 1500
