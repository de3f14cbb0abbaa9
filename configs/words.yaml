# A million rendered words on two CPU ranks. Each word is seen four times, in four typefaces.
#
#   plsc dataset words --output_dir words
#   python -m paddle.distributed.launch --nproc_per_node 2 tools/train.py \
#       --config_file words --data_dir words --val_targets unseen
#
# docs/reference/results.md has the time and the accuracy.

dataset: words
image_size: 16x64
batch_size: 128
num_workers: 0

random_mirror: false
rotation_jitter: 1
scale_jitter: 0.03
shear_jitter: 3
shift_jitter: 0.01
elastic_jitter: 0.05
stroke_jitter: 0.4
jitter_fill: 0

backbone: GlyphNet
embedding_size: 256
loss: CosFace
margin3: 0.15
scale: 32
sample_ratio: 0.01

# A word's four images come in consecutive steps. The first moves its centre, and the others train against it.
images_per_visit: 4
center_momentum: 0
center_lr_scale: 10

lr: 0.2  # For 512 images a step.
lr_schedule: cosine
train_num: 1 epoch
warmup_num: 100 steps
fp16: false

val_targets: []
validation_interval_step: 100000  # Only at the end, since the gallery has a million images.
log_interval_step: 100
