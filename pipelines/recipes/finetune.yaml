# finetune: a compact S2A-Net on a pretrained ResNet-18, for your own data. It keeps the best checkpoint.
# With a GPU, raise model.channels to 256 and train.steps to 10000, and try model.backbone: resnet50.a1_in1k.
tile: {size: 384, gap: 192, predict_size: 1024, truncated: ignore, background: 0.1}
model:
  backbone: resnet18.a1_in1k
  pretrained: true
  channels: 64
  strides: [8, 16, 32, 64]
  tower_depth: 1
  head_init: he
  box_loss: l1
train:
  steps: 3000
  batch_size: 4
  optimizer: adamw
  lr: 0.0005
  weight_decay: 0.05
  warmup_steps: 50
  warmup_from: 0.05
  schedule: cosine
  clip_norm: 10
  validations: 6
  keep: best
augment: {rotation: 0.5, shift: 0.125, zoom: 1.2}
