"""Maps the tensor names of MMRotate 0.x and 1.x to rotdet's."""

import re

import torch
from torch import Tensor, nn

from rotdet.models.heads.roi import POOLED_SIZE
from rotdet.nn import GroupConv2d
from rotdet.utils.errors import InputError

_FAM, _ODM = r"(?:fam_head|bbox_head_init)", r"(?:odm_head|bbox_head_refine\.0)"
# Applied in order, each to the result of those before.
_RENAMES = [
    (r"\.batch_norm_\[\d+\]", ""),
    (r"\.weights$", ".coefficients"),
    (r"^neck\.lateral_convs\.(\d)\.conv", r"neck.laterals.\1"),
    (r"^neck\.fpn_convs\.(\d)\.conv", r"neck.outputs.\1"),
    (r"^align_conv\.ac\.(\d)\.deform_conv", r"align.\1"),
    (rf"^{_ODM}\.feat_refine_module\.deform_conv", "align.0"),
    (rf"^{_ODM}\.or_conv", "orient"),
    (rf"^{_FAM}\.", "fam_"),
    (rf"^{_ODM}\.", "odm_"),
    (r"^(fam|odm)_cls_convs\.(\d)\.conv", r"\1_classify.hidden.\2"),
    (r"^(fam|odm)_reg_convs\.(\d)\.conv", r"\1_regress.hidden.\2"),
    (r"^(fam|odm)_(?:retina|odm)_cls", r"\1_classify.output"),
    (r"^(fam|odm)_(?:retina|odm)_reg", r"\1_regress.output"),
    (r"^rpn_head\.rpn_conv", "rpn.conv"),
    (r"^rpn_head\.rpn_cls", "rpn.objectness"),
    (r"^rpn_head\.rpn_reg", "rpn.regress"),
    (r"^roi_head\.bbox_head\.(\d)\.shared_fcs", r"stages.\1.hidden"),
    (r"^roi_head\.bbox_head\.(\d)\.fc_cls", r"stages.\1.classify"),
    (r"^roi_head\.bbox_head\.(\d)\.fc_reg", r"stages.\1.regress"),
]
# Constants and caches, which rotdet's layers recompute.
_DERIVED = re.compile(
    r"(.*)\.(?:indices|indices_\d+|filter|expanded_bias|bias_expansion|(_basisexpansion\..*\.sampled_basis))"
)


class RenamedTensors:
    """A checkpoint's tensors under rotdet's names, less the prefix "head.". source_names holds the file's names."""

    def __init__(self, state: dict[str, Tensor], two_stage: bool = False) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.source_names: dict[str, str] = {}
        self.is_version_0 = any(key.removeprefix("module.").startswith("fam_head.") for key in state)
        for key, tensor in state.items():
            name = key.removeprefix("module.")
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            if not two_stage:
                name = re.sub(r"^neck\.outputs\.([34])", lambda level: f"neck.extras.{int(level[1]) - 3}", name)
            self.tensors[name], self.source_names[name] = tensor, key

    def load_into(self, model: nn.Module, source: object) -> None:
        """Load the tensors. Raise if the model lacks one of the file's tensors, or the file one of the model's."""
        full_names = {name.removeprefix("head."): name for name in model.state_dict()}
        expected = dict(zip(full_names, model.state_dict().values(), strict=True))
        layers, tensors = {name.removeprefix("head."): layer for name, layer in model.named_modules()}, {}
        for name, tensor in self.tensors.items():
            derived = _DERIVED.fullmatch(name)
            if derived and derived[1] in layers:
                layer = layers[derived[1]]
                has_basis = isinstance(layer, GroupConv2d) and tensor.shape == layer.basis.shape
                if derived[2] and not (
                    has_basis and torch.allclose(tensor.float(), layer.get_buffer("basis"), atol=1e-5)
                ):
                    raise InputError(
                        f"{source}: {self.source_names[name]} is not the steerable basis of the published ReResNet"
                    )
                continue
            if name not in expected:
                raise InputError(f"{source}: unexpected key {self.source_names[name]}")
            if name.endswith(".coefficients") and tensor.numel() == expected[name].numel():
                tensor = tensor.view(expected[name].shape)
            if tensor.shape != expected[name].shape:
                raise InputError(
                    f"{source}: {self.source_names[name]} has shape {tuple(tensor.shape)}, "
                    f"not {tuple(expected[name].shape)}"
                )
            if re.fullmatch(r"stages\.\d\.hidden\.0\.weight", name):  # rotdet's RoI features are channels last
                tensor = tensor.unflatten(1, (-1, POOLED_SIZE * POOLED_SIZE)).transpose(1, 2).flatten(1)
            tensors[name] = tensor
        for name in expected:
            if name not in tensors and not name.endswith("num_batches_tracked"):
                raise self.create_missing_key_error(name, source)
        model.load_state_dict({full_names[name]: tensor for name, tensor in (expected | tensors).items()})

    def create_missing_key_error(self, name: str, source: object) -> InputError:
        """Return an error that names the tensor as the file would, derived from another tensor of its layer."""
        layer, _, field = name.rpartition(".")
        sibling = next((key for renamed, key in self.source_names.items() if renamed.rpartition(".")[0] == layer), None)
        if sibling:
            return InputError(
                f"{source}: missing key {sibling.rpartition('.')[0]}.{field.replace('coefficients', 'weights')}"
            )
        if align := re.fullmatch(r"align\.(\d)\.weight", name):
            name = f"align_conv.ac.{align[1]}" if self.is_version_0 else "bbox_head_refine.0.feat_refine_module"
            return InputError(f"{source}: missing key {name}.deform_conv.weight")
        return InputError(f"{source}: missing key for rotdet's {name}")
