# redet-quickstart: a small ReDet, trained from scratch on generated scenes. It needs no download and no GPU.
tile: {size: 256, gap: 96, truncated: ignore}
model:
  name: redet
  backbone: re_resnet18
  backbone_args: {width: 16, blocks: [1, 1, 1]}
  freeze_stem: false
  channels: 32
  strides: [8, 16]
  anchor_scale: 6
  proposals: 200
  roi_samples: 64
  head_width: 128
train:
  steps: 900
  batch_size: 4
  micro_batch: 4
  optimizer: adamw
  lr: 0.003
  weight_decay: 0.05
  warmup_steps: 50
  warmup_from: 0.05
  schedule: cosine
  clip_norm: 10
