# dota-cpu: a small S2A-Net on a pretrained ResNet-18, for trying real scenes without a GPU.
# Its schedule suits a few scenes (set data.source to their directory); all of DOTA needs far more steps.
data: {source: dota-v1.0}
tile: {size: 320, gap: 128, truncated: ignore}
model:
  backbone: resnet18.a1_in1k
  pretrained: true
  channels: 64
  strides: [8, 16, 32]
  tower_depth: 1
  head_init: he
  box_loss: l1
train:
  steps: 3000
  batch_size: 2
  optimizer: adamw
  lr: 0.0005
  weight_decay: 0.05
  warmup_steps: 50
  warmup_from: 0.05
  schedule: cosine
  clip_norm: 10
  validations: 3
