# quickstart: a small S2A-Net, trained from scratch on generated scenes. It needs no download and no GPU.
tile: {size: 256, gap: 96, truncated: ignore}
model:
  backbone: resnet10t
  backbone_args: {channels: [16, 32, 64, 96], stem_width: 8, stem_type: deep}
  freeze_stem: false
  freeze_norm: false
  channels: 48
  strides: [8, 16]
  tower_depth: 1
  head_init: he
  box_loss: l1
train:
  steps: 1600
  batch_size: 4
  micro_batch: 4
  optimizer: adamw
  lr: 0.003
  weight_decay: 0.05
  warmup_steps: 50
  warmup_from: 0.05
  schedule: cosine
  clip_norm: 10
augment:
  photometric:
    RandomBrightnessContrast: {brightness_limit: 0.1, contrast_limit: 0.1, p: 0.5}
