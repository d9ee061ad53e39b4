# quickstart: a small S2A-Net, trained from scratch on generated scenes. It needs no download and no GPU.

data:
  source: generated
  generated:
    train_scenes: 240
    val_scenes: 24
    test_scenes: 4
    side: 576
    seed: 0
  format: auto
  classes: null
  class_field: null
  rename: {}
  imagery:
    bands: null
    ranges: null
    metres_per_pixel: null
  val_fraction: 0.2
  difficult: auto

splits:
  train: [train]
  validate: [val]
  score: null
  predict: []

tile:
  size: 256
  gap: 96
  scales: [1.0]
  min_visible: 0.7
  truncated: ignore
  background: 0.0
  predict_size: null

model:
  name: s2anet
  backbone: resnet10t
  backbone_args:
    channels: [16, 32, 64, 96]
    stem_width: 8
    stem_type: deep
  pretrained: false
  freeze_stem: false
  freeze_norm: false
  neck: null
  neck_args: {}
  channels: 48
  strides: [8, 16]
  reference: false
  head: null
  head_args: {}
  assigner: null
  assigner_args: {}
  class_loss: focal
  class_loss_args: {}
  box_loss: l1
  box_loss_args: {}
  anchor_scale: 4.0
  anchor_angle: 0.0
  angles: le135
  tower_depth: 1
  head_init: he
  positive_iou: 0.5
  negative_iou: 0.4
  nearest_anchors: 0
  arn: true
  acl: align
  arf: true
  align_per_level: false
  bias_per_rotation: false

train:
  start_from: null
  epochs: 12
  steps: 1600
  batch_size: 4
  micro_batch: 4
  optimizer: adamw
  lr: 0.003
  momentum: 0.9
  weight_decay: 0.05
  warmup_steps: 50
  warmup_from: 0.05
  schedule: cosine
  decay_at: [0.6666666666666666, 0.9166666666666666]
  clip_norm: 10.0
  mixed_precision: true
  seed: 0
  validations: 4
  keep: last
  most_bad_steps: 10

augment:
  flips: true
  rotation: 0.0
  upright_classes: []
  shift: 0.0
  zoom: 1.0
  photometric:
    RandomBrightnessContrast:
      brightness_limit: 0.1
      contrast_limit: 0.1
      p: 0.5

predict:
  score: 0.05
  nms_iou: 0.1
  most_per_window: 2000
  merge: whole
  mixed_precision: true
  flips: false
  turns: false

evaluate:
  metric: voc07
  coco: true

run:
  workers: 1
  cpus: null
  device: auto
  loader_processes: null
  compile: false
  checkpoint_minutes: 10.0
  restarts: 10
  storage: null
  resume_across_code: false
  tracking_uri: null
  experiment: rotdet
