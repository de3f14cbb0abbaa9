# 40,000 Han and Hangul characters on a CPU, or any other set of white glyphs on black.
#
#   plsc dataset glyphs --output_dir glyphs
#   plsc train --config_file glyphs --data_dir glyphs --val_targets unseen
#
# docs/reference/results.md has the time and the accuracy.

dataset: glyphs
image_size: 32
batch_size: 128
num_workers: 1

random_mirror: false  # A mirrored character is another character.
rotation_jitter: 5
scale_jitter: 0.1
shear_jitter: 8
shift_jitter: 0.04
elastic_jitter: 0.05
stroke_jitter: 0.6
jitter_fill: 0

backbone: GlyphNet
embedding_size: 128
loss: CosFace
margin3: 0.15
scale: 32
sample_ratio: 0.1
center_init: mean  # A class is seen only about 38 times, which is too few to learn a centre from noise.

lr: 0.4  # For 512 images a step.
lr_schedule: cosine
train_num: 11000 steps
warmup_num: 100 steps
fp16: false

val_targets: []
log_interval_step: 100
