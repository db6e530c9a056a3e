# DCEIFlow on generated scenes with simulated events: about seven minutes on two cores, with no download.
task:
  class_path: accel_train.recipes.flow.DCEIFlow
  init_args:
    width: 0.25
    levels: 1
    radius: 1
    iterations: 2
    feature_weight: 0
    bidirectional: false
    # Without these two, the model predicts zero flow for longer than this run lasts.
    event_norm: pixel
    motion_init: true
train_data: {class_path: accel_train.recipes.flow.MovingLayers, init_args: {count: 100000, size: [48, 48], seed: 0}}
val_data: {class_path: accel_train.recipes.flow.MovingLayers, init_args: {count: 128, size: [48, 48], seed: 1}}
run_dir: runs/flow-tiny
# A run this short learns no matching, and the feature term only makes the image features constant. Leaving them
# as they start saves two of the four encoder passes their backward.
freeze: [fnet]
steps: 2600
batch_size: 8
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.95]}}
lr: {class_path: Linear, init_args: {start: 2e-3, warmup_fraction: 0.02, decay_fraction: 0.7}}
weight_decay: 1e-4
weight_decay_scales: {"*": 1}
clip_norm: 1
eval_every: 650
