# AlignConv compared with a deformable and a standard convolution.
held_out: true
seeds: [0, 1, 2]
set: {model.name: s2anet}
variants:
  plain: {model.acl: conv}
  deformable: {model.acl: deform}
  AlignConv: {model.acl: align}
