"""RoI Transformer (Ding et al., 2019), which is also the head of ReDet (Han et al., 2021).

The first stage turns horizontal proposals into rotated boxes. The second pools each of those in its own frame: in
space and, on equivariant features through RiRoIAlign, in orientation.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from rotdet.config.model import ReDetSettings
from rotdet.models.assigners.matching import Matcher, Matches, assign_by_iou
from rotdet.models.assigners.sampling import sample_anchors
from rotdet.models.batches import Candidates, Targets, gather_rows
from rotdet.models.coder import LE90
from rotdet.models.heads.base import Head
from rotdet.models.heads.roi import RoIStage
from rotdet.models.heads.rpn import Proposals, RegionProposalNetwork, get_enclosing_boxes
from rotdet.models.losses.criterion import Criterion
from rotdet.ops import IGNORED

_POSITIVE_FRACTION = 0.25
_CANDIDATES_PER_ROI = 10  # no more classes of one softmax can score above 0.1


class RoITransformerHead(Head):
    """A region proposal network and two RoI stages."""

    def __init__(self, num_classes: int, settings: ReDetSettings) -> None:
        super().__init__(num_classes)
        self.sample_count = settings.roi_samples
        self.rpn = RegionProposalNetwork(settings)
        self.stages = nn.ModuleList(RoIStage(num_classes, settings, rotated) for rotated in (False, True))
        self.coders = (
            replace(LE90, angle_unit=2 * math.pi, stds=(0.1, 0.1, 0.2, 0.2, settings.angle_stds[0])),
            replace(LE90, stds=(0.05, 0.05, 0.1, 0.1, settings.angle_stds[1])),
        )
        self.matcher = Matcher(partial(assign_by_iou, positive=0.5, negative=0.5, rescue=None))
        self.criterion = Criterion(settings, smooth_l1_beta=1.0, has_background=True)

    def compute_losses(self, feature_maps: list[Tensor], image_sizes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return the classification and box losses of the RPN and of both stages."""
        rpn_output = self.rpn(feature_maps)
        losses = self.rpn.compute_losses(rpn_output, image_sizes, targets)
        proposals = self.rpn.select_proposals(rpn_output, image_sizes)
        target_boxes = LE90.regularize(targets.boxes)
        for index, (stage, coder) in enumerate(zip(self.stages, self.coders, strict=True)):
            compared_boxes = target_boxes if index else get_enclosing_boxes(target_boxes)
            rois, matches, is_proposal = self._sample_proposals(proposals, targets._replace(boxes=compared_boxes))
            logits, deltas = stage(feature_maps, rois)
            columns = matches.classes.clamp(0, deltas.shape[2] - 1)
            deltas = deltas.gather(2, columns[..., None, None].expand(-1, -1, 1, 5))[:, :, 0]
            boxes = matches.gather_boxes(target_boxes, rois)
            class_loss, box_loss = self.criterion(coder, rois, logits, deltas, matches.classes, boxes)
            count = (matches.classes != IGNORED).sum().clamp(min=1)
            losses |= {f"stage{index + 1}_cls": class_loss / count, f"stage{index + 1}_reg": box_loss / count}
            proposals = Proposals(coder.decode(rois, deltas.detach()), is_proposal)
        return losses

    def _sample_proposals(self, proposals: Proposals, targets: Targets) -> tuple[Tensor, Matches, Tensor]:
        """Sample from the proposals and the targets themselves. Returns RoIs, matches, and a mask of the proposals."""
        matches = self.matcher(proposals.boxes, targets, proposals.mask)
        is_object = (targets.labels >= 0) & (targets.boxes[..., 2] * targets.boxes[..., 3] > 0)
        target_rows = torch.arange(is_object.shape[1], device=is_object.device).expand_as(is_object)
        matches = Matches(
            torch.cat([matches.classes, torch.where(is_object, targets.labels, IGNORED)], dim=1),
            torch.cat([matches.indices, target_rows], dim=1),
        )
        rows, is_sampled = sample_anchors(matches.classes, self.sample_count, _POSITIVE_FRACTION)
        rois = Proposals(gather_rows(torch.cat([proposals.boxes, targets.boxes], dim=1), rows), is_sampled)
        classes, indices = matches.select(rows)
        is_proposal = is_sampled & (rows < proposals.mask.shape[1])
        return rois.replace_padding(), Matches(torch.where(is_sampled, classes, IGNORED), indices), is_proposal

    def predict_rois(self, feature_maps: list[Tensor], image_sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first stage's boxes (B, R, 5), and the scores (B, R, classes) and deltas (B, R, classes, 5)."""
        proposals = self.rpn.select_proposals(self.rpn(feature_maps), image_sizes)
        if proposals.mask.is_cpu and not torch.compiler.is_compiling():  # padding comes last, and costs as much to pool
            count = max(int(proposals.mask.sum(dim=1).max()), 1)
            outputs = self._refine(feature_maps, Proposals(proposals.boxes[:, :count], proposals.mask[:, :count]))
            rows = torch.arange(proposals.mask.shape[1]).clamp(max=count - 1)
            rois, scores, deltas = (output[:, rows] for output in outputs)
        else:
            rois, scores, deltas = self._refine(feature_maps, proposals)
        return rois, scores * proposals.mask[..., None], deltas

    def _refine(self, feature_maps: list[Tensor], proposals: Proposals) -> tuple[Tensor, Tensor, Tensor]:
        boxes = proposals.replace_padding()
        first_logits, deltas = self.stages[0](feature_maps, boxes)
        rois = self.coders[0].decode(boxes, deltas[:, :, 0])
        logits, deltas = self.stages[1](feature_maps, rois)
        return rois, ((first_logits + logits) / 2).softmax(dim=2)[..., :-1], deltas

    def predict_candidates(self, feature_maps: list[Tensor], image_sizes: Tensor, max_count: int) -> Candidates:
        """Return the best pairs of a RoI and a class. model.proposals limits their number, and not max_count."""
        rois, scores, deltas = self.predict_rois(feature_maps, image_sizes)
        count = rois.shape[1] * min(self.num_classes, _CANDIDATES_PER_ROI)
        scores, pairs = scores.flatten(1).topk(count, sorted=False)
        rois, deltas = gather_rows(rois, pairs // self.num_classes), gather_rows(deltas.flatten(1, 2), pairs)
        return Candidates(self.coders[1].decode(rois, deltas, image_sizes), scores, pairs % self.num_classes)

    def get_output_classes(self) -> dict[str, list[int]]:
        """See ``Head.get_output_classes``."""
        classes = [*range(self.num_classes)]
        return {
            "stages.0.classify": [*classes, -1],
            "stages.1.classify": [*classes, -1],
            "stages.1.regress": sorted(classes * 5),
        }
