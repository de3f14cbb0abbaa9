# IResNet-50 with ArcFace and Partial FC on MS1MV3, with the hyperparameters of InsightFace's arcface_paddle
# (configs/ms1mv3_r50.py), for 8 GPUs.
# The tests run a few steps of it at a reduced size. It has NOT been trained to the end with this trainer.
#
#   python -m paddle.distributed.launch --gpus 0,1,2,3,4,5,6,7 tools/train.py \
#       --config_file configs/ms1mv3_r50.yaml --data_dir MS1M_v3

dataset: MS1MV3
num_classes: 93431
batch_size: 128

backbone: FresResNet50
embedding_size: 512
loss: ArcFace
sample_ratio: 0.1

lr: 0.1  # For 512 images a step.
momentum: 0.9
weight_decay: 5e-4
train_unit: epoch
train_num: 25
warmup_num: 0
decay_boundaries: [10, 16, 22]

val_targets: [lfw, cfp_fp, agedb_30]
log_interval_step: 100
