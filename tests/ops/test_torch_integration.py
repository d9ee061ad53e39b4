import pytest
import torch
import torchvision
from helpers import assert_close, generate_boxes
from op_calls import OP_NAMES, create_op_calls, run_with_gradients
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rotdet import ops
from rotdet.ops import dispatch, doctor


class CallRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "rotdet":
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})


def assert_all_close(actual, expected, **tolerances):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(actual_tensor, expected_tensor, **tolerances)


@pytest.mark.parametrize("name", OP_NAMES)
def test_opcheck_forward_and_backward(name):
    with CallRecorder() as recorded:
        run_with_gradients(*create_op_calls(8)[name])
    (forward, arguments), *backward = recorded.calls
    arguments = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments)
    torch.library.opcheck(forward, arguments)
    for operator, arguments in backward:
        torch.library.opcheck(operator, [value.detach() if torch.is_tensor(value) else value for value in arguments])


def test_compiles_as_one_graph():
    calls = create_op_calls()

    def call_all_ops(inputs):
        return [calls[name][0](*inputs[name]) for name in OP_NAMES]

    inputs = {name: tensors for name, (_, tensors) in calls.items()}
    sources = list({tensor: None for tensors in inputs.values() for tensor in tensors if tensor.requires_grad})
    results = []
    for function in (torch.compile(call_all_ops, fullgraph=True), call_all_ops):
        outputs = function(inputs)
        total = sum(output.square().sum() for output in outputs if output.requires_grad)
        results.append([*outputs, *torch.autograd.grad(total, sources)])
    assert_all_close(*results)


@pytest.mark.parametrize("name", OP_NAMES)
def test_empty_inputs_give_empty_outputs_and_zero_gradients(name):
    output, *gradients = run_with_gradients(*create_op_calls(0)[name])
    assert output.shape[0] == 0 and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("name", OP_NAMES)
def test_non_contiguous_inputs_match_contiguous_inputs(name):
    function, tensors = create_op_calls()[name]
    strided = [torch.stack([tensor, tensor], dim=-1)[..., 0] for tensor in tensors]
    assert not any(tensor.is_contiguous() for tensor in strided)
    assert_all_close(run_with_gradients(function, strided), run_with_gradients(function, tensors))


@pytest.mark.parametrize("name", OP_NAMES)
def test_autocast_casts_features_but_not_geometry(name):
    function, tensors = create_op_calls()[name]
    with torch.autocast("cpu", torch.bfloat16):
        actual = run_with_gradients(function, tensors)
    expected = run_with_gradients(function, tensors)
    assert actual[0].dtype == (torch.bfloat16 if name == "align_conv" else expected[0].dtype)
    assert_all_close(
        actual, expected, atol=0.15 if name == "align_conv" else 0, rtol=0.02 if name == "align_conv" else 0
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: ops.box_iou_rotated(b[:, :4], b), ValueError, r"a must have shape \(N, 5\), got \(3, 4\)"),
        (lambda b: ops.box_iou_rotated(b, b[:2], aligned=True), ValueError, r"b must have shape \(3, 5\)"),
        (lambda b: ops.box_iou_rotated(b.long(), b), TypeError, "floating-point"),
        (lambda b: ops.box_iou_rotated(b, b.to("meta")), ValueError, "b is on meta"),
        (lambda b: ops.box_iou_rotated(b.numpy(), b), TypeError, "must be a tensor"),
        (lambda b: ops.nms_rotated(b, b[:2, 0], 0.5), ValueError, "scores must have shape"),
        (lambda b: ops.nms_rotated(b, b[:, 0], 0.5, b[:, 0]), TypeError, "labels must hold integers"),
        (lambda b: ops.nms_rotated(b, b[:, 0], 50), ValueError, "from 0 to 1"),
        (lambda b: ops.align_conv(torch.ones(1, 2, 3, 1), b, torch.ones(2, 2, 3, 3), 8), ValueError, r"\(1, 3, 1, 5\)"),
        (
            lambda b: ops.roi_align_rotated(torch.ones(1, 2, 3, 3), b, 7, 1),
            ValueError,
            r"rois must have shape \(K, 6\)",
        ),
        (lambda b: ops.riroi_align(torch.ones(1, 12, 3, 3), torch.ones(1, 6), 7, 1), ValueError, "fields of 8"),
    ],
)
def test_invalid_argument_raises_with_its_name(call, error, message):
    with pytest.raises(error, match=message):
        call(generate_boxes(3))


def test_cpu_fallback_gives_same_results_and_warns_once(monkeypatch):
    expected = [run_with_gradients(*call) for call in create_op_calls().values()]
    monkeypatch.setattr(dispatch, "has_kernels", lambda device: False)
    dispatch._warn_of_cpu_fallback.cache_clear()
    with pytest.warns(UserWarning, match="to the CPU and back") as warnings:
        for call, values in zip(create_op_calls().values(), expected, strict=True):
            assert_all_close(run_with_gradients(*call), values)
    assert len(warnings) == 1


def test_doctor_passes_and_detects_an_incorrect_op(monkeypatch, capsys):
    assert doctor.check_installation()
    monkeypatch.setattr(ops, "nms_rotated", lambda *_: torch.tensor([0, 1]))
    assert not doctor.check_installation()
    assert "nms_rotated: WRONG" in capsys.readouterr().out


def test_static_shape_ops_equal_one_call_per_image_or_level():
    calls = create_op_calls(300)
    function, (anchors, objects) = calls["assign_batched"]
    padded = torch.nn.functional.pad(objects, (0, 0, 0, 9))
    assert torch.equal(function(anchors, padded), torch.stack(list(map(function, anchors, objects))))

    function, (groups,) = calls["nms_horizontal_mask"]
    for boxes, mask in zip(groups, function(groups), strict=True):
        expected = torchvision.ops.nms(torchvision.ops.box_convert(boxes, "cxcywh", "xyxy"), -torch.arange(300.0), 0.3)
        assert mask.nonzero()[:, 0].tolist() == expected.tolist() and 0 < len(expected) < 300

    def pool_by_level(x, rois, levels):
        fine, coarse = (ops.roi_align_rotated(x[..., ::step, ::step], rois, 3, 1 / 8 / step) for step in (1, 2))
        return torch.where(levels.view(-1, 1, 1, 1) == 0, fine, coarse)

    function, tensors = calls["multilevel_roi_align"]
    assert_all_close(run_with_gradients(function, tensors), run_with_gradients(pool_by_level, tensors))


@pytest.mark.parametrize("name", ["box_iou_aligned", "align_conv", "roi_align", "riroi_align", "multilevel_roi_align"])
def test_forward_mode_derivatives_match_finite_differences(name):
    function, tensors = create_op_calls(8)[name]
    torch.manual_seed(0)
    primals = {index: x.detach().double() for index, x in enumerate(tensors) if x.requires_grad}
    tangents = tuple(map(torch.randn_like, primals.values()))

    def call(*values):
        replaced = dict(zip(primals, values, strict=True))
        return function(*(replaced.get(index, x) for index, x in enumerate(tensors)))

    after, before = (
        call(*(x + step * dx for x, dx in zip(primals.values(), tangents, strict=True))) for step in (1e-6, -1e-6)
    )
    actual = torch.func.jvp(call, tuple(primals.values()), tangents)[1]
    assert actual.abs().max() > 0.01
    assert_close(actual, (after - before) / 2e-6)
