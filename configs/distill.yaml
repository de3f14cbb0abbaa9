# Train a small model to give a large one's embeddings, on images with or without labels.
#
#   plsc train --config_file distill --teacher large.onnx --data_dir people --backbone mbf
#
# docs/guides/replacing-a-model.md explains it.

teacher_weight: 640  # The teacher matters far more than the labels.
teacher_once: true  # A large teacher would take most of each step.

loss: CosFace
margin3: 0.2
scale: 32

optimizer: adamw
lr: 0.04  # For 512 images a step, so 0.005 on one rank.
weight_decay: 0.05
lr_schedule: cosine
train_num: 70 epochs
backbone_grad_clip: 5

random_crop: 0.1
color_jitter: 0.3
rotation_jitter: 5

holdout_share: 0.05
