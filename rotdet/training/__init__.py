"""The training loop and its data. It knows nothing of Ray or MLflow."""
