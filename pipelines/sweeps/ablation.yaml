# The S2A-Net paper's ablation: anchor refinement (ARN), AlignConv (ACL) and active rotating filters (ARF).
held_out: true
seeds: [0, 1]
set: {model.name: s2anet}
variants:
  baseline: {model.arn: false, model.acl: conv, model.arf: false}
  ARF: {model.arn: false, model.acl: conv, model.arf: true}
  ARN: {model.arn: true, model.acl: conv, model.arf: false}
  ARN + ARF: {model.arn: true, model.acl: conv, model.arf: true}
  ARN + ACL: {model.arn: true, model.acl: align, model.arf: false}
  ARN + ACL + ARF: {model.arn: true, model.acl: align, model.arf: true}
