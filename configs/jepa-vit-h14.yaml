# I-JEPA ViT-H/14 as published, for ImageNet on GPUs. Pass --train_data.root and --val_data.root.
extends: jepa-vit-b16
task: {init_args: {model: vit_huge, patch_size: 14}}
run_dir: runs/jepa-vit-h14
epochs: 300
micro_batch_size: 64
