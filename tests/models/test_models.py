import pytest
import torch
from helpers import TINY_SETTINGS, assert_close, create_tiny_model, generate_boxes

from rotdet.models import PostProcessor, Targets, pad_targets
from rotdet.nn import AlignConv, DeformConv, ORConv2d
from rotdet.nn.folding import optimize_for_inference
from rotdet.utils.errors import InputError

NON_DEFAULT_TARGETS = {"angles": "continuous", "nearest_anchors": 6, "class_loss": "quality"}
VARIANTS = [
    *((name, {}) for name in TINY_SETTINGS),
    *(
        ("s2anet", {key: value})
        for key, value in [
            ("arn", False),
            ("acl", "deform"),
            ("acl", "conv"),
            ("arf", False),
            ("box_loss", "iou"),
            ("angles", "le90"),
        ]
    ),
    ("s2anet", {"backbone": "re_resnet18", "backbone_args": {"width": 8}, "strides": (8, 16, 32, 64)}),
    ("s2anet", NON_DEFAULT_TARGETS),
    ("retinanet", NON_DEFAULT_TARGETS | {"box_loss": "gaussian"}),
    ("redet", {"riroi": False}),
    ("redet", {"reference": True}),
    ("redet", {"backbone": "resnet10t", "backbone_args": {}}),
]
NO_THRESHOLDS = PostProcessor(score=0.0, nms_iou=1.0, max_count=20)


def create_images():
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(3, 96, 130, generator=generator), torch.rand(3, 70, 64, generator=generator)]


def create_targets(count):
    return {"boxes": generate_boxes(count, 64, (12, 40)), "labels": torch.arange(count) % 4}


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_every_parameter_gets_a_gradient_and_folding_preserves_scores(name, settings):
    model = create_tiny_model(name, **settings).train()
    sum(model(create_images(), [create_targets(5), create_targets(0)]).values()).backward()
    for key, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), key
    folded = optimize_for_inference(model)
    for actual, expected in zip(
        folded(create_images(), post_processor=NO_THRESHOLDS),
        model.eval()(create_images(), post_processor=NO_THRESHOLDS),
        strict=True,
    ):
        assert actual["boxes"].shape == (20, 5)
        assert_close(actual["scores"], expected["scores"], atol=1e-5)


@pytest.mark.parametrize("name", TINY_SETTINGS)
def test_tiles_without_objects_have_class_losses_and_no_box_losses(name):
    losses = create_tiny_model(name).train()(create_images(), [create_targets(0), create_targets(0)])
    assert all(loss == 0 if key.endswith("reg") else 0 < loss < 1e3 for key, loss in losses.items())


@pytest.mark.parametrize(
    ("name", "settings"), [*((name, {}) for name in TINY_SETTINGS), ("s2anet", NON_DEFAULT_TARGETS)], ids=str
)
def test_oversized_and_degenerate_boxes_give_finite_gradients(name, settings):
    model = create_tiny_model(name, **settings).train()
    boxes = torch.tensor([[10.0, 40, 800, 300, 0], [30, 30, 40, 0, 0], [900, 900, 20, 10, 0]])
    sum(model(create_images()[:1], [{"boxes": boxes, "labels": torch.arange(3)}]).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_ignored_region_is_neither_positive_nor_negative():
    model, region = (
        create_tiny_model().train(),
        {"boxes": torch.tensor([[48.0, 48, 34, 30, 0]]), "labels": torch.tensor([-1])},
    )
    ignored, background = (model(create_images()[:1], [target]) for target in (region, create_targets(0)))
    assert ignored["fam_reg"] == 0 and ignored["fam_cls"] < background["fam_cls"]


def test_each_ablation_setting_changes_its_layer():
    feature_maps = [torch.randn(1, 32, 8, 8), torch.randn(1, 32, 4, 4)]
    for arn in (False, True):
        fam, odm = create_tiny_model(arn=arn).head.predict_stages(feature_maps)
        assert torch.equal(odm.anchors[0], fam.anchors[0]) != arn
    for acl, layer_class in [("align", AlignConv), ("deform", DeformConv), ("conv", torch.nn.Conv2d)]:
        assert type(create_tiny_model(acl=acl).head.align[0]) is layer_class
    for arf, layer_class, width in [(True, ORConv2d, 4), (False, torch.nn.Conv2d, 32)]:
        model = create_tiny_model(arf=arf)
        assert type(model.head.orient) is layer_class and model.head.odm_classify.hidden[0].in_channels == width


def test_invalid_arguments_raise_with_the_cause():
    with pytest.raises(ValueError, match=r"float \(3, H, W\)"):
        create_tiny_model().eval()([torch.zeros(3, 32, 32, dtype=torch.uint8)])
    with pytest.raises(ValueError, match="one target for each image"):
        create_tiny_model().train()(create_images())
    with pytest.raises(InputError, match="acl must be one of align, deform, conv"):
        create_tiny_model(acl="aligned")


@pytest.mark.parametrize("label", [-2, 4, 99])
@pytest.mark.parametrize("name", TINY_SETTINGS)
def test_label_out_of_range_raises(name, label):
    with pytest.raises(ValueError, match=f"labels must be from 0 to num_classes - 1 = 3.* got {label}"):
        create_tiny_model(name).train()(create_images()[:1], [create_targets(1) | {"labels": torch.tensor([label])}])


@pytest.mark.parametrize(
    ("name", "settings"), [("s2anet", {}), ("retinanet", NON_DEFAULT_TARGETS | {"box_loss": "iou"})], ids=str
)
def test_padding_does_not_change_the_losses(name, settings):
    model, batch = create_tiny_model(name, **settings).train(), create_images()[0][None]
    targets = pad_targets([create_targets(5)])
    wider = Targets(*(x[:1] for x in pad_targets([create_targets(5), create_targets(70)])))
    assert (targets.mask.shape, wider.mask.shape) == ((1, 16), (1, 256))
    assert_close(*(torch.stack(list(model.compute_losses(batch, item).values())) for item in (targets, wider)))
