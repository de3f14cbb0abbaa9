# A first run that needs no download: generated identities, validated on others that training never sees.
#
#   plsc train --config_file quickstart

use_synthetic_dataset: true
num_classes: 2000
image_size: 32
batch_size: 64
num_workers: 1

backbone: SmallNet
embedding_size: 128
loss: CosFace
margin3: 0.2
scale: 30
sample_ratio: 0.1

lr: 0.8  # For 512 images a step, so 0.1 on one rank.
train_unit: step
train_num: 1500
warmup_num: 50
decay_boundaries: [1100, 1350]
fp16: false

val_targets: [generated]
validation_interval_step: 500
save_interval_step: 500
output: output/quickstart
