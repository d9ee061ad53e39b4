"""Reads an MMRotate checkpoint, or the ImageNet ReResNet, and infers its settings."""

import ast
import contextlib
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rotdet.config.model import ModelSettings, ReDetSettings, S2ANetSettings
from rotdet.models.backbones.re_resnet import BLOCKS, ReResNet
from rotdet.models.checkpoint_import.keys import RenamedTensors
from rotdet.models.checkpoint_import.unpickler import load_pickled_checkpoint
from rotdet.structures.metadata import ModelMetadata
from rotdet.structures.names import DOTA_CLASSES
from rotdet.utils.errors import InputError

_PUBLISHED_ANGLE_STDS = (1.0, 0.5)


class Checkpoint:
    """A checkpoint file of MMRotate 0.x or 1.x."""

    def __init__(self, path: Path) -> None:
        content = load_pickled_checkpoint(path)
        state = content.get("state_dict", content) if isinstance(content, dict) else None
        if not (
            isinstance(state, dict)
            and state
            and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items())
        ):
            raise InputError(f"{path} holds no state_dict of tensors")
        self.path, self.meta = path, content["meta"] if isinstance(content.get("meta"), dict) else {}
        self.is_detector = any(key.removeprefix("module.").startswith("neck.") for key in state)
        if not self.is_detector:  # an ImageNet classifier, whose last layer has no use here
            backbone_state = {key: value for key, value in state.items() if not key.startswith(("head.", "fc."))}
            state = {f"backbone.{key.removeprefix('backbone.')}": value for key, value in backbone_state.items()}
        self.keys = RenamedTensors(state, two_stage=any("roi_head." in key for key in state))
        self.config = _parse_config_values(self.meta.get("config") or self.meta.get("cfg"))

    def _get_length(self, name: str) -> int:
        if name not in self.keys.tensors:
            raise self.keys.create_missing_key_error(name, self.path)
        return len(self.keys.tensors[name])

    def _count_indices(self, pattern: str) -> int:
        """Return one more than the highest index that the pattern's group matches among the keys."""
        return 1 + max((int(match[1]) for name in self.keys.tensors if (match := re.match(pattern, name))), default=-1)

    def infer_backbone_settings(self) -> dict[str, Any]:
        """Return the backbone's settings, from the keys and shapes."""
        blocks = tuple(self._count_indices(rf"backbone\.layer{stage}\.(\d+)\.") for stage in range(1, 5))
        bottleneck = any(".conv3." in name for name in self.keys.tensors)
        depths = (50, 101) if bottleneck else (18, 34)
        depth = next((depth for depth in depths if BLOCKS[depth] == blocks), depths[0])
        norms = [match for key in self.keys.source_names.values() if (match := re.search(r"batch_norm_\[(\d+)\]", key))]
        if not norms:
            return {
                "backbone": f"resnet{depth}",
                "backbone_args": {} if BLOCKS[depth] == blocks else {"layers": blocks},
            }
        orientations = int(norms[0][1])
        arguments = {
            "width": self._get_length("backbone.bn1.weight") * orientations,
            "orientations": orientations,
            "blocks": blocks,
        }
        return {"backbone": f"re_resnet{depth}", "backbone_args": arguments, "reference": True}

    def infer_model_settings(self) -> tuple[int, ModelSettings]:
        """Return the number of classes and the model's settings."""
        common = self.infer_backbone_settings()
        if self._count_indices(r"stages\.(\d)"):
            common["reference"] = True
            stds = tuple(row[4] for row in self.config["target_stds"] if len(row) == 5)[:2] or _PUBLISHED_ANGLE_STDS
            return self._get_length("stages.0.classify.bias") - 1, ReDetSettings(
                **common,
                channels=self._get_length("rpn.conv.bias"),
                head_width=self._get_length("stages.0.hidden.0.bias"),
                riroi="RoIAlignRotated" not in self.config["type"],
                angle_stds=stds,
            )
        if not any(name.startswith("odm_") for name in self.keys.tensors):
            raise InputError(f"{self.path} is neither MMRotate's S2A-Net nor its ReDet")
        if other := {*self.config["angle_version"], *self.config["angle_range"]} - {"le135"}:
            raise InputError(
                f"{self.path} uses the angle convention {other.pop()}; S2A-Net is imported with le135 only"
            )
        return self._get_length("odm_classify.output.bias"), S2ANetSettings(
            **common,
            channels=self._get_length("orient.bias"),
            tower_depth=self._count_indices(r"fam_regress\.hidden\.(\d)"),
            anchor_angle=0.0 if self.keys.is_version_0 else math.pi / 2,
            align_per_level=self.keys.is_version_0,
            bias_per_rotation=True,
        )

    def _get_class_names(self, count: int) -> list[str]:
        dataset = self.meta.get("dataset_meta")
        names = self.meta.get("CLASSES") or (dataset.get("classes") if isinstance(dataset, dict) else None)
        if isinstance(names, list | tuple) and len(names) == count:
            return list(map(str, names))
        return next(
            (names for names in DOTA_CLASSES.values() if len(names) == count), [f"class-{n}" for n in range(count)]
        )

    def get_metadata(self, class_count: int) -> ModelMetadata:
        """Return the classes and the window size from the checkpoint, with MMRotate's merging."""
        scales = [scale for scale in self.config["img_scale"] + self.config["scale"] if isinstance(scale, tuple | list)]
        size = max((value for scale in scales for value in scale if isinstance(value, int)), default=1024)
        return ModelMetadata.from_options(self._get_class_names(class_count), size=size, merge="official")

    def load_backbone_tensors(self) -> dict[str, Tensor]:
        """Return the state dict of a checkpoint that holds a ReResNet alone."""
        settings = self.infer_backbone_settings()
        if not settings["backbone"].startswith("re_"):
            raise InputError(f"{self.path} is neither an MMRotate detector nor a ReResNet")
        backbone = ReResNet(int(settings["backbone"].removeprefix("re_resnet")), **settings["backbone_args"])
        self.keys.load_into(torch.nn.ModuleDict({"backbone": backbone}), self.path)
        return backbone.state_dict()


def _parse_config_values(text: object) -> defaultdict[str, list[Any]]:
    """Return the literal keyword arguments of a config's Python text, in order. The text is parsed, never run."""
    values = defaultdict(list)
    try:
        nodes = [
            node for node in ast.walk(ast.parse(text if isinstance(text, str) else "")) if isinstance(node, ast.keyword)
        ]
    except SyntaxError as error:
        raise InputError(f"the checkpoint's config cannot be read, so its box encoding is unknown: {error}") from error
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
        with contextlib.suppress(ValueError):
            values[str(node.arg)].append(ast.literal_eval(node.value))
    return values
