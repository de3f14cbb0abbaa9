# The omniglot recipe on eight times the classes: each rotation by 90 degrees and each mirror image of a
# character is a class of its own.
#
#   python benchmarks/prepare_data.py turn omniglot/background turned
#   python -m paddle.distributed.launch --nproc_per_node 2 tools/train.py \
#       --config_file configs/omniglot_long.yaml --data_dir turned

dataset: Omniglot
image_size: 32
batch_size: 32
num_workers: 1

random_mirror: false  # A mirrored character is another character.
rotation_jitter: 10
scale_jitter: 0.15
shear_jitter: 10
shift_jitter: 0.07
jitter_fill: 255

backbone: SmallNet
embedding_size: 128
loss: CosFace
margin3: 0.2
scale: 30
sample_ratio: 0.1

lr: 0.8  # For 512 images a step, so 0.1 on two ranks.
lr_schedule: cosine
train_unit: epoch
train_num: 10
warmup_num: 0.1
fp16: false

do_validation_while_train: false
log_interval_step: 200
output: output/omniglot_long
