"""The library's first client: DVC's stages, sweeps and cluster jobs. Only this package imports Ray and MLflow."""

import os

# Each library reads these when it is imported.
for _name, _value in {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}.items():
    os.environ.setdefault(_name, _value)
