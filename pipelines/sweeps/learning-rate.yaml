# A search over the learning rate and weight decay, with Optuna. ASHA stops poor trials at their validations.
held_out: true
search:
  train.lr: {log_uniform: [1e-4, 3e-2]}
  train.weight_decay: {log_uniform: [1e-5, 1e-1]}
budget: {trials: 20}
