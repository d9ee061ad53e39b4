# For the recipe ssdd-cpu, on its short schedule: S2A-Net's parts, added one by one.
held_out: true
seeds: [0, 1, 2]
set: {train.steps: 4000}
variants:
  baseline: {model.arn: false, model.acl: conv, model.arf: false}
  ARN: {model.arn: true, model.acl: conv, model.arf: false}
  ARN + ACL: {model.arn: true, model.acl: align, model.arf: false}
  ARN + ACL + ARF: {model.arn: true, model.acl: align, model.arf: true}
