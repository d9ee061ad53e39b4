# Pixels are never copied into DVC's cache. Checkpoints lie in runs/, which is no output, so they outlive a rerun.
# Outputs persist, because DVC would otherwise delete them before a stage runs, with any file that a user put there.
stages:
  download:
    cmd: rotdet download
    # Must be true if data.source is a directory with links to other directories, which DVC does not follow.
    always_changed: false
    params: [data.source, data.generated, splits, train.start_from]
    deps:
      - rotdet/data/sources/generated.py
    outs:
      - data/raw/source.json: {cache: false, persist: true}
      - data/links: {cache: false, persist: true}

  convert:
    cmd: rotdet convert
    # Its report says whether the tiles and the anchors suit the objects.
    params: [data, splits, tile, model]
    deps:
      - data/raw/source.json
      - data/source
      - rotdet/data
    outs:
      - data/labels.npz: {persist: true}
      - data/validation.sha256: {cache: false, persist: true}
      - results/data: {cache: false, persist: true}

  tile:
    cmd: rotdet tile
    params: [tile, splits.train]
    deps:
      - data/labels.npz
      - data/raw/source.json
      - data/source
      - rotdet/data
    outs:
      - data/tiles: {cache: false, persist: true}

  train:
    cmd: rotdet train
    # The weight file stores the prediction settings. A change to them validates again, but does not train again.
    params: [model, train, augment, splits.train, splits.validate, predict, evaluate.metric]
    deps:
      - data/labels.npz
      - data/links
      - data/tiles
      - data/validation.sha256
      - plugins
      - rotdet/api
      - rotdet/csrc
      - rotdet/geometry
      - rotdet/ops
      - rotdet/nn
      - rotdet/models
      - rotdet/training
    outs:
      - results/model.safetensors: {persist: true}
      - results/run.json: {cache: false, persist: true}
      - results/plots/training.csv: {cache: false, persist: true}

  predict:
    cmd: rotdet predict
    params: [predict, splits]
    deps:
      - data/labels.npz
      - data/raw/source.json
      - data/source
      - results/model.safetensors
      - plugins
      - rotdet/inference
    outs:
      - results/detections: {persist: true}
      - results/submission: {persist: true}

  evaluate:
    cmd: rotdet evaluate
    params: [evaluate, splits.train, splits.validate, splits.score]
    deps:
      - data/labels.npz
      - results/detections
      - rotdet/evaluation
    outs:
      - results/plots/ap.csv: {cache: false, persist: true}
      - results/plots/precision_recall.csv: {cache: false, persist: true}
    metrics:
      - results/metrics.json: {cache: false, persist: true}

  report:
    cmd: rotdet report --no-sweeps
    params: [splits]
    deps:
      - data/labels.npz
      - results/run.json
      - results/detections
      - results/metrics.json
    outs:
      - results/report: {cache: false, persist: true}

plots:
  - results/plots/training.csv: {x: step, y: loss, title: Training loss}
  - results/plots/ap.csv: {template: bar_horizontal, x: ap, y: class, title: AP by class}
  - results/plots/precision_recall.csv: {template: scatter, x: recall, y: precision, title: Precision and recall of each class}
