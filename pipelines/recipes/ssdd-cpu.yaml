# ssdd-cpu: a small S2A-Net for the ships of SSDD, from scratch, on two cores. Set data.source to SSDD's directory.
# Its short schedule is train.steps: 4000.
# To compare settings, score held-out training images instead of the test ones: splits.score: [val].
splits: {train: [train], validate: [], score: [test]}
tile: {size: 256, gap: 128, predict_size: 704, truncated: ignore, background: 0.2}
model:
  backbone: resnet10t
  backbone_args: {channels: [16, 48, 96, 128], stem_width: 8, stem_type: deep}
  freeze_stem: false
  freeze_norm: false
  channels: 32
  strides: [8, 16, 32]
  anchor_scale: 3
  tower_depth: 1
  head_init: he
  angles: continuous
  nearest_anchors: 8
  class_loss: quality
  box_loss: l1
train:
  steps: 13000
  batch_size: 4
  micro_batch: 4
  optimizer: adamw
  lr: 0.002  # at twice this, with a short warm-up, some runs do not converge
  weight_decay: 0.05
  warmup_steps: 150
  warmup_from: 0.05
  schedule: cosine
  clip_norm: 10
  validations: 0
augment: {shift: 0.125}
predict: {nms_iou: 0.3}  # moored ships are adjacent
