# The ReDet paper's ablation of the backbone and of RiRoIAlign, for a workspace of the recipe redet-quickstart.
# The plain backbone has the equivariant ones' blocks and channels. With a paper recipe, give that row resnet50.tv_in1k
# and no arguments, and drop the C4 row, which has no published ImageNet weights.
held_out: true
seeds: [0, 1, 2]
set: {model.name: redet}
variants:
  plain backbone:
    model.backbone: resnet10t
    model.backbone_args: {channels: [16, 32, 64, 128], stem_width: 8, stem_type: deep}
  C4 + RiRoIAlign: {model.backbone_args.orientations: 4}
  C8 + RoIAlign: {model.riroi: false}
  C8 + RiRoIAlign: {}
