"""train() and evaluate(). Nothing here imports Ray, MLflow or DVC."""
