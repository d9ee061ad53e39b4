"""MMRotate's side of imported_weights.py. The published files are of its 0.x line, which 1.x is set up to imitate."""

import copy

import torch
from mmengine.logging import MessageHub
from mmengine.runner.checkpoint import get_state_dict, save_checkpoint
from peer_models import build_random_model, create_data_sample, load_config

HEIGHT, WIDTH = 256, 320
VERSION_0_NAMES = {
    "bbox_head_refine.0.retina_": "odm_head.odm_",
    "bbox_head_refine.0.": "odm_head.",
    "bbox_head_init.": "fam_head.",
}


class AlignByLevel(torch.nn.Module):
    """Five of MMRotate's own AlignConvs, as its 0.x line has them."""

    def __init__(self, shared):
        super().__init__()
        self.levels = torch.nn.ModuleList(copy.deepcopy(shared) for _ in range(5))
        for level in self.levels:
            level.deform_conv.weight.data.normal_(0, 0.025)

    def forward(self, feature_maps, anchors):
        return [module(feature_maps, anchors)[level] for level, module in enumerate(self.levels)]


def build_s2anet(is_version_0):
    config = load_config("s2anet")
    model = build_random_model(config)
    if not is_version_0:
        return model, get_state_dict(model), {"cfg": config.pretty_text}
    generator, refine = model.bbox_head_init.prior_generator, model.bbox_head_refine[0]
    create_rotated_anchors = generator.single_level_grid_priors

    def create_horizontal_anchors(*arguments, **options):
        anchors = create_rotated_anchors(*arguments, **options)
        anchors.tensor[:, 4] = 0
        return anchors

    generator.single_level_grid_priors = create_horizontal_anchors
    refine.feat_refine_module = AlignByLevel(refine.feat_refine_module)
    state = {
        key.replace("bbox_head_refine.0.feat_refine_module.levels", "align_conv.ac"): value
        for key, value in get_state_dict(model).items()
    }
    for new, name in VERSION_0_NAMES.items():
        state = {key.replace(new, name): value for key, value in state.items()}
    return model, state, {}


def build_redet(is_version_0):
    config = load_config("redet")
    for head, std in zip(config.model.roi_head.bbox_head, (1, 0.5) if is_version_0 else (0.1, 0.05), strict=True):
        head.bbox_coder.target_stds = [*head.bbox_coder.target_stds[:4], std]
    model = build_random_model(config)
    return (
        model,
        get_state_dict(model.train() if is_version_0 else model),
        {"config" if is_version_0 else "cfg": config.pretty_text},
    )


@torch.no_grad()
def save_and_predict(name, is_version_0, path):
    """Save a checkpoint, and return an RGB image with MMRotate's boxes, scores and labels for it."""
    model, state, meta = {"s2anet": build_s2anet, "redet": build_redet}[name](is_version_0)
    hub = MessageHub.get_instance("training")
    hub.update_scalar("loss", 1.0)
    save_checkpoint({"state_dict": state, "meta": meta, "message_hub": hub.state_dict()}, str(path))
    coarse = torch.nn.functional.interpolate(torch.rand(1, 3, 16, 20), (HEIGHT, WIDTH), mode="bicubic")[0]
    pixels = (255 * coarse + 20 * torch.randn(coarse.shape)).clamp(0, 255).byte()
    batch = {"inputs": [pixels.flip(0)], "data_samples": [create_data_sample(HEIGHT, WIDTH)]}
    detections = model.eval().test_step(batch)[0].pred_instances
    return [
        value.numpy() for value in (pixels.permute(1, 2, 0), detections.bboxes, detections.scores, detections.labels)
    ]
