# IResNet-100 with CosFace and Partial FC on WebFace42M, with the hyperparameters of InsightFace's arcface_torch
# (configs/wf42m_pfc02_r100.py), for 8 GPUs.
# The tests run a few steps of it at a reduced size. It has NOT been trained to the end with this trainer.
#
#   python -m paddle.distributed.launch --gpus 0,1,2,3,4,5,6,7 tools/train.py \
#       --config_file configs/webface42m_r100.yaml --data_dir WebFace42M

dataset: WebFace42M
num_classes: 2059906
batch_size: 128

backbone: FresResNet100
follow_arcface_torch: true
embedding_size: 512
loss: CosFace
margin3: 0.4
sample_ratio: 0.2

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
validation_interval_step: 10000
save_interval_step: 10000
log_interval_step: 100
