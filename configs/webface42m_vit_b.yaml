# ViT-B with CosFace, Partial FC and AdamW on WebFace42M, with the hyperparameters of InsightFace's arcface_torch
# (configs/wf42m_pfc03_40epoch_8gpu_vit_b.py), for 8 GPUs.
# The tests run a few steps of it at a reduced size. It has NOT been trained to the end with this trainer.
#
#   python -m paddle.distributed.launch --gpus 0,1,2,3,4,5,6,7 tools/train.py \
#       --config_file configs/webface42m_vit_b.yaml --data_dir WebFace42M

dataset: WebFace42M
num_classes: 2059906
batch_size: 256
accumulate_steps: 12

backbone: ViT_base
follow_arcface_torch: true
dropout: 0.05  # Stochastic depth.
patch_masking: 0.05
embedding_size: 512
loss: CosFace
margin3: 0.4
sample_ratio: 0.3

optimizer: adamw
lr: 0.001
lr_batch_size: 24576
weight_decay: 0.1
# arcface_torch sums the gradients of the 12 batches, and this trainer averages them.
backbone_grad_clip: 0.41666667  # 5 / 12
adam_epsilon: 8.3333333e-10  # 1e-8 / 12
lr_schedule: polynomial
lr_power: 1
train_unit: epoch
train_num: 40
warmup_num: 4

do_validation_while_train: false
