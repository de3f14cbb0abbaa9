# IResNet-100 with ArcFace on MS1MV2, with the hyperparameters of InsightFace's arcface_torch
# (configs/ms1mv2_r100.py), for 8 GPUs.
# The tests run a few steps of it at a reduced size. It has NOT been trained to the end with this trainer.
#
#   python -m paddle.distributed.launch --gpus 0,1,2,3,4,5,6,7 tools/train.py \
#       --config_file configs/ms1mv2_r100.yaml --data_dir faces_emore

dataset: MS1MV2
num_classes: 85742
batch_size: 128

backbone: FresResNet100
follow_arcface_torch: true
embedding_size: 512
loss: ArcFaceTorch
sample_ratio: 1.0

lr: 0.1
lr_batch_size: 1024
momentum: 0.9
weight_decay: 5e-4
backbone_grad_clip: 5
lr_schedule: polynomial
lr_power: 1
train_unit: epoch
train_num: 20
warmup_num: 0

val_targets: [lfw, cfp_fp, agedb_30]
log_interval_step: 100
