import os
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from helpers import read_golden_keys

from rotdet import models
from rotdet.models.checkpoint_import.checkpoint import Checkpoint
from rotdet.models.checkpoint_import.unpickler import load_pickled_checkpoint
from rotdet.models.importer import convert_checkpoint, import_weights
from rotdet.models.initialization import build_initial_model
from rotdet.models.weights import Weights
from rotdet.nn.steerable import compute_steerable_basis
from rotdet.utils.errors import InputError

VERSION_0_NAMES = {
    "bbox_head_refine.0.retina_": "odm_head.odm_",
    "bbox_head_refine.0.": "odm_head.",
    "bbox_head_init.": "fam_head.",
}


def create_source_state(name):
    """Return a state dict with MMRotate's keys and shapes. Values are broadcast, so that the files stay small."""
    state = {}
    for index, (key, shape, _) in enumerate(read_golden_keys(name)):
        state[key] = torch.tensor(index + 1.0).expand(shape)
        if key.endswith("sampled_basis"):
            state[key] = torch.tensor(compute_steerable_basis(round(shape[3] ** 0.5), 8, shape[2] == 1)[0]).float()
    return state


def save_checkpoint(directory, state, **meta):
    torch.save({"state_dict": state, "meta": meta}, directory / "source.pth")
    return directory / "source.pth"


def test_version_0_s2anet_has_five_align_layers_and_horizontal_anchors(tmp_path):
    state = create_source_state("s2anet_r50")
    del state["bbox_head_refine.0.feat_refine_module.deform_conv.weight"]
    for new, old in VERSION_0_NAMES.items():
        state = {key.replace(new, old): value for key, value in state.items()}
    state |= {
        f"align_conv.ac.{level}.deform_conv.weight": torch.tensor(level / 8).expand(256, 256, 3, 3)
        for level in range(5)
    }
    import_weights(save_checkpoint(tmp_path, state), tmp_path / "imported.safetensors")
    weights = Weights.load(tmp_path / "imported.safetensors")
    assert [layer.weight.mean().item() * 8 for layer in weights.model.head.align] == [0, 1, 2, 3, 4]
    assert weights.model.settings.anchor_angle == 0
    assert (weights.metadata.windows.size, weights.metadata.classes[4]) == (1024, "small-vehicle")


def test_redet_encoding_is_read_from_config_and_defaults_to_published_values(tmp_path):
    state = create_source_state("redet_re50")
    settings = convert_checkpoint(Checkpoint(save_checkpoint(tmp_path, state))).model.settings
    assert (settings.angle_stds, settings.reference, settings.riroi) == ((1, 0.5), True, True)
    config = """model = dict(rpn=dict(target_stds=[1., 1., 1., 1.]), heads=[dict(target_stds=(.1, .1, .2, .2, .1)),
        dict(target_stds=[.05, .05, .1, .1, .05])], layer=dict(type='RoIAlignRotated'), other=print('run'))
test = dict(img_scale=(800, 512))"""
    weights = convert_checkpoint(
        Checkpoint(save_checkpoint(tmp_path, state, config=config, CLASSES=tuple("abcdefghijklmno")))
    )
    assert (weights.model.settings.angle_stds, weights.model.settings.riroi) == ((0.1, 0.05), False)
    assert (weights.metadata.windows.size, weights.metadata.classes[-1]) == (800, "o")


def test_imagenet_backbone_initializes_redet(tmp_path):
    state = {
        key.removeprefix("backbone."): value
        for key, value in create_source_state("redet_re50").items()
        if key.startswith("backbone.")
    }
    import_weights(
        save_checkpoint(tmp_path, state | {"head.fc.weight": torch.ones(2)}), tmp_path / "backbone.safetensors"
    )
    model = build_initial_model(models.redet(1, head_width=8).settings, ["a"], tmp_path / "backbone.safetensors")
    assert torch.equal(model.backbone.layer4[2].conv3.coefficients.flatten(), state["layer4.2.conv3.weights"])


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("s2anet_r50", "bbox_head_init.reg_convs.0.conv.bias"),
        ("s2anet_r50", "backbone.layer2.1.conv2.weight"),
        ("s2anet_r50", "bbox_head_refine.0.feat_refine_module.deform_conv.weight"),
        ("redet_re50", "backbone.layer3.0.conv1.weights"),
        ("redet_re50", "rpn_head.rpn_conv.bias"),
    ],
)
def test_missing_or_unexpected_key_raises_with_its_name(name, key, tmp_path):
    state = create_source_state(name)
    with pytest.raises(InputError, match=r"unexpected key neck\.extra\.weight"):
        convert_checkpoint(Checkpoint(save_checkpoint(tmp_path, state | {"neck.extra.weight": torch.ones(1)})))
    del state[key]
    with pytest.raises(InputError, match=f"missing key.* {key}"):
        convert_checkpoint(Checkpoint(save_checkpoint(tmp_path, state)))


@pytest.mark.parametrize("zipped", [False, True])
def test_pickled_training_state_is_not_executed(zipped, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    stored = {
        "state_dict": OrderedDict(a=torch.arange(6.0).view(2, 3).T),
        "hub": [CreatesDirectory(), np.arange(3), np.float64(2), {1}],
    }
    torch.save(stored, tmp_path / "source.pth", _use_new_zipfile_serialization=zipped)
    assert torch.equal(load_pickled_checkpoint(tmp_path / "source.pth")["state_dict"]["a"], stored["state_dict"]["a"])
    assert not (tmp_path / "ran").exists()


def test_torchscript_and_truncated_files_raise(tmp_path):
    torch.save({}, tmp_path / "program.pth")
    with zipfile.ZipFile(tmp_path / "program.pth", "a") as archive:  # the member by which torch recognizes TorchScript
        archive.writestr("program/constants.pkl", b"")
    with pytest.raises(InputError, match="TorchScript"):
        load_pickled_checkpoint(tmp_path / "program.pth")
    (tmp_path / "truncated.pth").write_bytes((tmp_path / "program.pth").read_bytes()[:200])
    with pytest.raises(InputError, match="not a valid"):
        load_pickled_checkpoint(tmp_path / "truncated.pth")
