# For the recipe ssdd-cpu, on its short schedule: a small ReDet.
held_out: true
set: {train.steps: 4000}
variants:
  ReDet:
    model:
      name: redet
      backbone: re_resnet18
      anchor_scale: 3
      proposals: 200
      roi_samples: 48
      head_width: 128
    model.backbone_args: {width: 16, blocks: [1, 1, 1, 1]}
