# DUSt3R at 512 px with the linear head as published, for Co3D on GPUs. Pass --train_data.root and --val_data.root.
# The paper starts from the 224 px stage: --load_weights runs/pointmap-224
extends: pointmap-224
task: {init_args: {image_size: [384, 512]}}
train_data: {init_args: {size: [384, 512]}}
val_data: {init_args: {size: [384, 512]}}
run_dir: runs/pointmap-512
batch_size: 64
micro_batch_size: 4
lr: {init_args: {warmup_epochs: 20}}
