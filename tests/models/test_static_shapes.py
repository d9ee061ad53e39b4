"""Losses and candidates trace as one graph, with no data-dependent shape and so no synchronization with a GPU."""

from dataclasses import replace

import pytest
import torch
from helpers import REAL_DATA, ROOT, GeneratedSamples, assert_close, create_tiny_model, generate_boxes, needs_real_data

from rotdet import models
from rotdet.config.params import load_params
from rotdet.config.training import TrainSettings
from rotdet.data.reader import DatasetReader
from rotdet.data.tiles.store import TileStore
from rotdet.data.tiles.writer import write_tiles
from rotdet.models.plugins import allow_plugins
from rotdet.recipes import find_shipped_file, get_template_path
from rotdet.structures.names import DOTA_CLASSES
from rotdet.training.batches import MicroBatches
from rotdet.training.dataset import TileSamples

# One recipe for each distinct model.
RECIPES = list(
    {repr(load_params(path).model): path for path in sorted(get_template_path("recipes").iterdir())}.values()
)
PLUGIN_PARTS = {
    "neck": "example:LateralNeck",
    "assigner": "example:assign_by_center",
    "class_loss": "example:varifocal_loss",
    "box_loss": "example:linear_iou_loss",
}
IMAGES = torch.rand(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
TARGETS = models.pad_targets(
    [{"boxes": generate_boxes(n, 96, (12, 50)), "labels": torch.arange(n) % 3} for n in (5, 0)]
)


@pytest.fixture
def graphs():
    torch.compiler.reset()
    yield []
    torch.compiler.reset()


def compile_static(function, graphs):
    """Compile with a back end that records each graph, and checks that all of its shapes are constants."""

    def record_graph(graph, inputs):
        for node in graph.graph.nodes:
            value = node.meta.get("example_value")
            assert not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool), node
            assert all(isinstance(size, int) for size in getattr(value, "shape", ())), node
        graphs.append(graph)
        return graph

    return torch.compile(function, fullgraph=True, dynamic=False, backend=record_graph)


def assert_compiled_losses_match(model, graphs):
    """On a CPU the eager path gathers its positives, so this also compares that path with the masked one."""
    results = []
    for compute_losses in (model.train().compute_losses, compile_static(model.compute_losses, graphs)):
        torch.manual_seed(0)
        losses = torch.stack(list(compute_losses(IMAGES, TARGETS).values()))
        results.append((losses, *torch.autograd.grad(losses.sum(), list(model.head.parameters()))))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 2e-3 * expected.norm()  # rounding can flip a ReLU
    assert_close(results[0][0], results[1][0])
    assert results[0][0].min() > 0


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_compiles_to_one_graph(recipe, graphs):
    settings = load_params(recipe).model
    if hasattr(settings, "proposals"):
        settings = replace(settings, proposals=50, roi_samples=16)
    model = models.build(3, settings, download=False)
    assert_compiled_losses_match(model, graphs)
    with torch.no_grad():
        expected = model.eval().predict_candidates(IMAGES)
        actual = compile_static(model.predict_candidates, graphs)(IMAGES)
    assert_close(actual.scores.sort().values, expected.scores.sort().values)
    assert len(graphs) == 2


@pytest.mark.parametrize("box_loss", ["smooth_l1", "l1", "iou", "gaussian"])
@pytest.mark.parametrize("name", ["retinanet", "redet"])
def test_every_box_loss_compiles_to_one_graph(name, box_loss, graphs):
    model = create_tiny_model(name, box_loss=box_loss, backbone="resnet10t", backbone_args={"channels": (8, 8, 8, 8)})
    assert_compiled_losses_match(model, graphs)
    assert len(graphs) == 1


def test_plugin_parts_compile_to_one_graph(graphs):
    with allow_plugins([ROOT / "plugins/example.py"]):
        assert_compiled_losses_match(create_tiny_model(head="example:SharedHead", **PLUGIN_PARTS), graphs)
    assert len(graphs) == 1


def test_200_batches_cause_at_most_five_compilations(graphs):
    class CrowdedSamples(GeneratedSamples):
        """Tiles with from 0 to 3,000 objects, which spans what DOTA's have."""

        def load_sample(self, index, seed):
            count = int(3001 ** (index / (len(self) - 1))) - 1
            boxes, labels = generate_boxes(count, 32, (4, 12), index), torch.arange(count) % 4
            return super().load_sample(0, seed)._replace(boxes=boxes, labels=labels)

        def __len__(self):
            return 200

    model, object_counts = create_tiny_model("retinanet").train(), set()
    compute_losses = compile_static(model.compute_losses, graphs)
    batches = MicroBatches(CrowdedSamples(1, 160), TrainSettings(batch_size=1, micro_batch=1))
    for step in range(200):
        pixels, targets = batches[step, 0]
        object_counts.add(int(targets.mask.sum()))
        assert compute_losses(pixels[:, :32, :32].permute(0, 3, 1, 2) / 255, targets)["cls"].isfinite()
    assert len(object_counts) > 100 and len(graphs) == 5


@needs_real_data
def test_200_real_batches_cause_at_most_five_compilations(graphs, tmp_path):
    source, params = REAL_DATA / "dota-scenes", load_params(find_shipped_file("recipe", "s2anet-r50-dota"))
    write_tiles(DatasetReader(DOTA_CLASSES["dota-v1.0"]).read(source), source, tmp_path, params.tile)
    batches = MicroBatches(TileSamples(TileStore(tmp_path), params.augment), params.train)
    compute_losses = compile_static(create_tiny_model(num_classes=15).train().compute_losses, graphs)
    for step in range(200):
        pixels, targets = batches[step, 0]
        images = pixels[:, :32, :32].permute(0, 3, 1, 2) / 255  # tiles have one size, so a corner is enough
        assert compute_losses(images, targets)["odm_cls"].isfinite()
    assert 1 < len(graphs) <= 5
