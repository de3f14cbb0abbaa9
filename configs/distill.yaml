# Train a small model to give a large one's embeddings, on images with or without labels.
#
#   plsc train --config_file distill --teacher large.onnx --data_dir people --backbone mbf
#
# docs/guides/replacing-a-model.md explains it.

teacher_weight: 64  # Setting it also makes a run without a teacher an error.

loss: CosFace
margin3: 0.2
scale: 32

lr: 0.4  # For 512 images a step.
lr_schedule: cosine
train_num: 20 epochs
backbone_grad_clip: 5

random_crop: 0.1
color_jitter: 0.3
rotation_jitter: 5

val_targets: []
