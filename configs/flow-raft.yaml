# Two-frame RAFT at full size, for FlyingChairs2 on a GPU. Pass --train_data.root and --val_data.root.
extends: flow-chairs
task: {class_path: accel_train.recipes.flow.RAFT, init_args: {iterations: 12}}
train_data: {init_args: {events: none}}
val_data: {init_args: {events: none}}
run_dir: runs/flow-raft
epochs: 20
