# DisCo's own diffusion model with images, which takes its released checkpoints, on a triplane-vae-disco run.
# Give LASA's folder as --train_data.root and --val_data.root, and one category as the categories of both.
extends: triplane-diffusion
task: {init_args: {network: disco, vae: runs/triplane-vae-disco, image_width: 1280}}
train_data: {init_args: {views: 5}}
val_data: {init_args: {views: 5}}
run_dir: runs/triplane-diffusion-disco
