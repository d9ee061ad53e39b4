"""Comparisons with values recorded from MMRotate."""

import math
import zlib

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_same_boxes, load_golden, read_golden_keys

from rotdet import geometry, models
from rotdet.models import AnchorGenerator, PostProcessor, pad_targets
from rotdet.models.anchors import mask_anchors_on_image
from rotdet.models.checkpoint_import.checkpoint import Checkpoint
from rotdet.models.checkpoint_import.keys import RenamedTensors
from rotdet.models.coder import CODERS
from rotdet.models.heads.rpn import get_enclosing_boxes
from rotdet.models.importer import convert_checkpoint
from rotdet.nn.folding import optimize_for_inference

LOSSES = ("fam_cls", "fam_reg", "odm_cls", "odm_reg")


def get_corners(boxes):
    return torch.cat([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2], dim=1)


@pytest.mark.parametrize("convention", ["le135", "le90"])
def test_angle_conventions_match_mmrotate(convention):
    golden, coder = load_golden("coders"), CODERS[convention]
    assert_close(coder.wrap(golden["angle"]), golden[f"angle_{convention}"])
    assert_same_boxes(coder.regularize(golden["box"]), golden[f"box_{convention}"])
    assert_same_boxes(
        coder.regularize(torch.from_numpy(geometry.quads_to_boxes(golden["poly"]))),
        golden[f"poly_{convention}"],
        atol=1e-3,
    )


def test_corners_and_enclosing_boxes_match_mmrotate():
    golden = load_golden("coders")
    assert_close(
        geometry.boxes_to_quads(golden["box"]).reshape(-1, 4, 2)[:, [2, 1, 0, 3]], golden["box_poly"].view(-1, 4, 2)
    )
    assert_close(get_corners(get_enclosing_boxes(golden["box"])), golden["box_hull"])


@pytest.mark.parametrize("name", ["s2a", "redet1", "redet2"])
def test_coders_match_mmrotate(name):
    golden = load_golden("coders")
    redet = models.redet(1, 18, backbone_args={"width": 8}, channels=8, head_width=8)
    coder, priors = (
        {"s2a": CODERS["le135"], "redet1": redet.head.coders[0], "redet2": redet.head.coders[1]}[name],
        golden[f"{name}_prior"],
    )
    if name == "redet1":
        priors = torch.cat(
            [(priors[:, :2] + priors[:, 2:]) / 2, priors[:, 2:] - priors[:, :2], 0 * priors[:, :1]], dim=1
        )
    assert_close(coder.encode(priors, golden[f"{name}_gt"]), golden[f"{name}_encoded"], rtol=1e-5)
    assert_same_boxes(coder.decode(priors, golden[f"{name}_delta"]), golden[f"{name}_decoded"])
    if name != "redet1":
        assert_same_boxes(
            coder.decode(priors[None], golden[f"{name}_delta"][None], torch.tensor([[200.0, 240]]))[0],
            golden[f"{name}_decoded_clipped"],
        )


def test_anchors_match_mmrotate():
    golden = load_golden("coders")
    feature_maps = {
        key: [torch.empty(1, 1, *size) for size in golden[key].tolist()] for key in ("anchor_sizes", "rpn_anchor_sizes")
    }
    anchors = torch.cat(
        AnchorGenerator((8, 16, 32, 64, 128), [4], angle=math.pi / 2)(feature_maps["anchor_sizes"]), dim=1
    )
    assert_close(anchors[0], golden["anchors"])
    assert torch.equal(mask_anchors_on_image(anchors, torch.tensor([[64.0, 96]]))[0], golden["anchors_valid_64x96"])
    assert_close(
        get_corners(
            torch.cat(AnchorGenerator((4, 8, 16, 32, 64), [8], (0.5, 1, 2))(feature_maps["rpn_anchor_sizes"]), dim=1)[0]
        ),
        golden["rpn_anchors"],
    )


def test_each_roi_is_pooled_from_its_level():
    golden, head = (
        load_golden("ops"),
        models.redet(1, 18, backbone_args={"width": 8}, channels=8, head_width=8).head.stages[1],
    )
    feature_maps = [
        torch.full((1, 8, 4096 // stride, 4096 // stride), float(level)) for level, stride in enumerate(head.strides)
    ]
    boxes = torch.cat([torch.full((40, 2), 2048.0), golden["level_rois"][:, 3:]], dim=1)
    assert_close(head.pool(feature_maps, boxes[None])[:, 3, 3, 0], golden["level_index"])


def assert_outputs(model, feature_maps, golden, size, atol, box_atol):
    fam, odm = model.head.predict_stages(feature_maps)
    for actual, key in [(fam.deltas, "fam_reg"), (odm.logits, "odm_cls"), (odm.deltas, "odm_reg")]:
        assert_close(torch.cat(actual, dim=1), golden[key], atol)
    assert_close(torch.cat([model.head.fam_classify(x) for x in feature_maps], dim=1), golden["fam_cls"], atol)
    assert_same_boxes(torch.cat(odm.anchors, dim=1), golden["refined"], box_atol, 1e-4)
    candidates = model.head.predict_candidates(feature_maps, torch.tensor([size] * len(feature_maps[0])), 2000)
    for image, actual in enumerate(map(PostProcessor(), *candidates)):
        assert torch.equal(actual["labels"], golden[f"det_labels_{image}"])
        assert_close(actual["scores"], golden[f"det_scores_{image}"], atol)
        assert_same_boxes(actual["boxes"], golden[f"det_boxes_{image}"], box_atol, 1e-4)


def test_s2anet_head_matches_mmrotate():
    golden = load_golden("s2anet_head")
    model = models.s2anet(3, backbone="resnet18", channels=32, anchor_angle=math.pi / 2, bias_per_rotation=True)
    del model.backbone, model.neck
    keys = RenamedTensors({key[2:]: value for key, value in golden.items() if key.startswith("w/")})
    keys.load_into(model, "golden")
    feature_maps = [golden[f"feat_{level}"].requires_grad_() for level in range(5)]
    targets = [{"boxes": golden[f"gt_boxes_{image}"], "labels": golden[f"gt_labels_{image}"]} for image in range(2)]
    assert_outputs(model, feature_maps, golden, (128, 160), 1e-4, 1e-3)

    for image, target in enumerate(targets):
        for stage, anchors in (("fam", golden["anchors"]), ("odm", golden["refined"][image])):
            padded = pad_targets([target])
            matches = model.head.matcher(anchors[None], padded, torch.ones(1, len(anchors), dtype=torch.bool))
            classes, boxes = matches.classes[0], matches.gather_boxes(padded.boxes, anchors[None])[0]
            assert torch.equal(torch.where(classes < 0, 3, classes), golden[f"{stage}_labels"][image])
            assert torch.equal(classes != -2, golden[f"{stage}_label_weights"][image] == 1)
            assert_close(
                model.head.coder.encode(anchors, boxes)[classes >= 0], golden[f"{stage}_targets"][image][classes >= 0]
            )

    losses = model.head.compute_losses(feature_maps, torch.tensor([[128.0, 160]] * 2), pad_targets(targets))
    sum(losses.values()).backward()
    for name in LOSSES:
        assert_close(losses[name], golden[f"loss_{name}"])
    for level, x in enumerate(feature_maps):
        assert_close(x.grad, golden[f"dfeat_{level}"], atol=1e-6)
    recorded = {name: golden[f"dw/{key}"] for name, key in keys.source_names.items() if f"dw/{key}" in golden}
    assert len(recorded) == 23
    for name, expected in recorded.items():
        assert_close(model.head.get_parameter(name).grad, expected, atol=1e-5)


def sample_normal(key, shape):
    return np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shape)


def generate_weight(key, shape):
    """Return the weight that the recording used."""
    z = sample_normal(key, shape)
    if len(shape) >= 4:
        gains = {
            "retina_reg": 0.1,
            "retina_cls": 0.5,
            "lateral_convs": 0.5,
            "fpn_convs": 1,
            "or_conv": 1,
            "downsample": 1,
        }
        return (
            z
            * next((gain for part, gain in gains.items() if part in key), math.sqrt(2))
            / math.sqrt(math.prod(shape[1:]))
        )
    by_suffix = {
        "running_var": np.exp(0.2 * z),
        "bn3.weight": 0.25 + 0.025 * z,
        "weight": 1 + 0.1 * z,
        "retina_cls.bias": 0.1 * z - 4,
    }
    return next((value for suffix, value in by_suffix.items() if key.endswith(suffix)), 0.1 * z)


def test_imported_s2anet_r50_matches_mmrotate(tmp_path):
    golden = load_golden("s2anet_r50_whole")
    rows = read_golden_keys("s2anet_r50")
    state = {key: torch.tensor(generate_weight(key, shape)).to(getattr(torch, dtype)) for key, shape, dtype in rows}
    torch.save({"state_dict": state}, tmp_path / "source.pth")
    checkpoint = Checkpoint(tmp_path / "source.pth")
    model = convert_checkpoint(checkpoint).model
    images = torch.tensor(sample_normal("input", (1, 3, 256, 256))).float() * model.std + model.mean

    for network in (model, optimize_for_inference(model)):
        with torch.no_grad():
            feature_maps = network.extract_features(images)
            for level, x in enumerate(feature_maps):
                assert_close(x[0, ::32], golden[f"fpn_slice_{level}"], atol=2e-4)
            assert_outputs(network, feature_maps, golden, (256, 256), 2e-4, 1e-2)

    losses = model.train()(images, [{"boxes": golden["gt_boxes_0"], "labels": golden["gt_labels_0"]}])
    sum(losses.values()).backward()
    for name in LOSSES:
        assert_close(losses[name], golden[f"loss_{name}"], atol=2e-4)
    norms = {
        checkpoint.keys.source_names[name.removeprefix("head.")]: value.grad.norm()
        for name, value in model.named_parameters()
        if value.requires_grad
    }
    assert_close([norms.get(key, 0) for key, *_ in rows], golden["grad_norm"], atol=0, rtol=2e-3)


@pytest.mark.parametrize(
    ("settings", "total", "trained"),
    [
        ({"name": "s2anet", "bias_per_rotation": True}, 36_466_024, 36_240_680),
        ({"name": "redet"}, 31_666_479, 31_640_063),
    ],
)
def test_default_parameter_counts_match_mmrotate(settings, total, trained):
    parameters = list(getattr(models, settings["name"])(freeze_stem=True, **settings).parameters())
    assert sum(p.numel() for p in parameters) == total
    assert sum(p.numel() for p in parameters if p.requires_grad) == trained
