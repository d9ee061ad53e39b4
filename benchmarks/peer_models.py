"""MMRotate's side of models.py: its detectors, with random weights. It runs in the peers' environment."""

import math
from pathlib import Path

import mmrotate
import timing
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.optim import OptimWrapper
from mmengine.runner.checkpoint import get_state_dict
from mmengine.structures import InstanceData
from mmrotate.registry import MODELS
from mmrotate.structures import RotatedBoxes
from mmrotate.utils import register_all_modules

register_all_modules()
torch.set_num_threads(timing.THREADS)
CONFIGS = {"s2anet": "s2anet/s2anet-le135_r50_fpn_1x_dota.py", "redet": "redet/redet-le90_re50_refpn_1x_dota.py"}


def load_config(name, depth=50):
    """MMCV has no RiRoIAlign for the CPU, so ReDet gets RoIAlignRotated."""
    config = Config.fromfile(Path(mmrotate.__file__).parent / ".mim/configs" / CONFIGS[name])
    config.model.backbone.init_cfg = None
    if depth == 18:
        config.model.backbone.depth, config.model.neck.in_channels = 18, [64, 128, 256, 512]
    if name == "redet":
        layer = {"type": "RoIAlignRotated", "out_size": 7, "sample_num": 2, "clockwise": True}
        config.model.roi_head.bbox_roi_extractor[1].roi_layer = layer
    return config


def create_data_sample(height, width):
    sizes = dict.fromkeys(("img_shape", "ori_shape"), (height, width))
    return DetDataSample(metainfo=sizes | {"scale_factor": (1.0, 1.0)})


def build_random_model(config):
    torch.manual_seed(0)
    model = MODELS.build(config.model)
    # Unless each block's last norm is small, the logits grow until most scores tie at 1.
    last_norm = "bn3" if config.model.backbone.depth >= 50 else "bn2"
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.7, 1.4)
        elif name.endswith(("bias", "running_mean")) and "expanded" not in name:
            tensor.normal_(-4.5 if "retina_cls" in name else 0, 0.1)
        elif name.endswith(".weight") and tensor.dim() == 1:
            tensor.normal_(0.25 if last_norm in name else 1, 0.03)
        elif name.endswith(".weight"):
            tensor.normal_(0, (0.3 if "_reg." in name else 1.2) / math.sqrt(tensor[0].numel()))
    return model.train().eval()  # e2cnn rebuilds its filters on this switch


def save_random_weights(name, depth, path):
    config = load_config(name, depth)
    torch.save({"state_dict": get_state_dict(build_random_model(config)), "meta": {"cfg": config.pretty_text}}, path)


def time_model(name, depth, weights_path, batch, is_training):
    model = MODELS.build(load_config(name, depth).model).eval()
    model.load_state_dict(torch.load(weights_path)["state_dict"])
    model.train().train(is_training)
    sgd = torch.optim.SGD(model.parameters(), 1e-9, 0.9, weight_decay=1e-4)
    optimizer = OptimWrapper(sgd, clip_grad={"max_norm": 35})
    samples = [tuple(map(torch.from_numpy, sample)) for sample in batch]

    def call():
        data = {"inputs": [], "data_samples": []}
        for pixels, boxes, labels in samples:
            data["inputs"].append(pixels.flip(2).permute(2, 0, 1).contiguous())
            data["data_samples"].append(sample := create_data_sample(*pixels.shape[:2]))
            sample.gt_instances = InstanceData(bboxes=RotatedBoxes(boxes.clone()), labels=labels)
        if is_training:
            return model.train_step(data, optimizer)["loss"].item()
        with torch.no_grad():
            detections = model.test_step(data)[0].pred_instances
        return torch.column_stack([detections.bboxes, detections.scores, detections.labels]).numpy()

    return timing.time_model_call(call)
