# LFWcrop's faces (Sanderson and Lovell, ICB 2009), a few thousand images, on a CPU.
#
#   python benchmarks/prepare_data.py lfwcrop lfwcrop splits
#   python tools/train.py --config_file configs/lfwcrop.yaml --data_dir splits/train

dataset: LFWcrop
image_size: 32
batch_size: 64
num_workers: 1

rotation_jitter: 5
scale_jitter: 0.08
shift_jitter: 0.06
color_jitter: 0.3

backbone: SmallNet
embedding_size: 128
loss: CosFace
margin3: 0.2
scale: 30
sample_ratio: 1.0

lr: 0.8  # For 512 images a step, so 0.1 on one rank.
weight_decay: 0.005
lr_schedule: cosine
train_unit: epoch
train_num: 40
warmup_num: 0.5
fp16: false

do_validation_while_train: false
log_interval_step: 50
output: output/lfwcrop
