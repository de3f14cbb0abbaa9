# Fine-tune a pretrained model on your own classes. docs/guides/fine-tuning.md explains the settings.
#
#   plsc train --config_file finetune --pretrained model.pt --data_dir people

fit_to_data: true
fit_to_network: true
center_init: mean

loss: CosFace
margin3: 0.3
scale: 32

backbone_lr_scale: 0.25
lr_schedule: cosine
backbone_grad_clip: 5
fp16: false

random_crop: 0.1
color_jitter: 0.2
num_workers: 2

holdout_share: 0.2
val_targets: []
