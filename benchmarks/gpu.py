"""Times the ops and S2A-Net on a GPU, and torchvision's equivalents. Without a GPU it does a dry run on the CPU."""

import copy
from functools import partial

import timing
import torch
import torchvision
from timing import format_duration, measure_median_seconds, print_header, print_row

from rotdet import models, ops
from rotdet.nn.folding import optimize_for_inference, optimize_for_training

ON_GPU = torch.cuda.is_available()
DEVICE, SIZE = ("cuda", 1024) if ON_GPU else ("cpu", 256)


def to_device(array):
    return torch.from_numpy(array).to(DEVICE)


def compare_calls(work, call, peer_call=None):
    synchronize = torch.cuda.synchronize if ON_GPU else lambda: None
    seconds, actual = measure_median_seconds(call, 0.3, synchronize)
    if peer_call is None:
        return print_row(work, format_duration(seconds), "")
    peer_seconds, expected = measure_median_seconds(peer_call, 0.3, synchronize)
    assert ((actual - expected).abs() > 0.02 * expected.abs().max()).float().mean() < 1e-4, (
        f"the results differ: {work}"
    )
    print_row(work, format_duration(seconds), format_duration(peer_seconds))


def add_backward(function, x):
    return lambda: torch.autograd.grad(function().square().sum(), x)[0]


def compare_overlap_ops():
    anchors, objects = to_device(timing.create_anchors(SIZE)), to_device(timing.generate_boxes(500, SIZE))
    peer_boxes = [boxes * boxes.new_tensor([1, 1, 1, 1, -180 / torch.pi]) for boxes in (anchors, objects)]
    has_rotated_iou = hasattr(torch.ops.torchvision, "box_iou_rotated")
    peer = (lambda: torchvision.ops.box_iou(*peer_boxes, fmt="cxcywhr")) if has_rotated_iou else None
    compare_calls(f"IoU, {len(anchors):,} anchors x 500 objects", lambda: ops.box_iou_rotated(anchors, objects), peer)
    compare_calls("assignment, the same", lambda: ops.assign_max_iou(anchors, objects))
    for count in (2000, 100_000):
        boxes, scores = map(to_device, timing.generate_detections(count))
        compare_calls(f"NMS, {count:,} boxes", lambda boxes=boxes, scores=scores: ops.nms_rotated(boxes, scores, 0.1))


def compare_sampling_ops(dtype):
    x, weight = (
        torch.randn(shape, device=DEVICE, requires_grad=True)
        for shape in [(1, 256, SIZE // 8, SIZE // 8), (256, 256, 3, 3)]
    )
    features = x.detach().to(dtype, memory_format=torch.channels_last).requires_grad_()
    anchors, rois = to_device(timing.generate_refined_anchors(SIZE // 8, 8)), to_device(timing.generate_rois())
    offsets = timing.compute_deformable_offsets(anchors, 8)
    calls = {
        "AlignConv": (
            lambda: ops.align_conv(features, anchors, weight.to(dtype), 8),
            lambda: torchvision.ops.deform_conv2d(x, offsets, weight, padding=1),
        ),
        "RoIAlignRotated": (lambda: ops.roi_align_rotated(features, rois, 7, SIZE / 8192), None),
        "RiRoIAlign": (lambda: ops.riroi_align(features, rois, 7, SIZE / 8192), None),
    }
    for name, (call, peer_call) in calls.items():
        compare_calls(f"{name}, {dtype}, forward", call, peer_call)
        compare_calls(
            f"{name}, {dtype}, forward and backward",
            add_backward(call, features),
            peer_call and add_backward(peer_call, x),
        )


class DeformableAlign(torch.nn.Module):
    """MMRotate's formulation of AlignConv, on torchvision's kernel."""

    def __init__(self, layer):
        super().__init__()
        self.weight = layer.weight

    def forward(self, x, anchors, stride):
        return torchvision.ops.deform_conv2d(
            x, timing.compute_deformable_offsets(anchors, stride), self.weight, padding=1
        ).relu()


def compare_models():
    """Time the model as `Detector` and the training step run it, and the unfused model in eager float32."""
    model, batch = (
        models.s2anet(backbone="resnet50" if ON_GPU else "resnet18", freeze_stem=True, freeze_norm=True).to(DEVICE),
        2,
    )
    baseline = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    baseline.head.align = torch.nn.ModuleList(map(DeformableAlign, baseline.head.align))
    images, boxes = torch.rand(batch, 3, SIZE, SIZE, device=DEVICE), to_device(timing.generate_boxes(50, SIZE))
    targets = models.pad_targets([{"boxes": boxes, "labels": torch.arange(50, device=DEVICE) % 15}] * batch)
    autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU)

    def predict_logits(network):
        return torch.cat(network.head.predict_levels(network.extract_features(images)).logits, dim=1).float()

    def run_step(network, forward):
        loss = sum(forward(images, targets).values())
        torch.autograd.grad(loss, [parameter for parameter in network.parameters() if parameter.requires_grad])
        return loss.detach()

    for name in ("S2A-Net", "S2A-Net, compiled"):
        frozen, trainable = optimize_for_inference(model), optimize_for_training(model.train())
        options = {"fullgraph": True, "dynamic": False, "backend": "inductor" if ON_GPU else "aot_eager"}
        predict, compute_losses = (
            autocast(torch.compile(function, disable=not name.endswith("compiled"), **options))
            for function in (partial(predict_logits, frozen), trainable.compute_losses)
        )
        with torch.no_grad():
            compare_calls(f"{name}, inference", predict, partial(predict_logits, baseline.eval()))
        compare_calls(
            f"{name}, forward and backward",
            partial(run_step, trainable, compute_losses),
            partial(run_step, baseline.train(), baseline.compute_losses),
        )


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: these times are a rehearsal on the CPU.")
    print_header("work", "rotdet", "torchvision, float32")
    compare_overlap_ops()
    for dtype in (torch.float32, torch.bfloat16)[: 1 + ON_GPU]:
        compare_sampling_ops(dtype)
    compare_models()
