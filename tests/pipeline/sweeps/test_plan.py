import re
import shutil

import pytest
from helpers import ROOT
from scipy import stats

from rotdet.api.workspace import Workspace
from rotdet.config.params import load_params
from rotdet.pipeline.sweeps.comparison import compare_scores
from rotdet.pipeline.sweeps.driver import check_plan
from rotdet.pipeline.sweeps.plan import Plan
from rotdet.recipes import find_shipped_file
from rotdet.utils.errors import InputError
from rotdet.utils.yaml_files import read_mapping


def create_plan(directory, text, recipe="quickstart"):
    (directory / "sweep.yaml").write_text(text)
    params = find_shipped_file("recipe", recipe)
    return Plan(directory / "sweep.yaml", Workspace(directory, load_params(params)), read_mapping(params), {})


@pytest.mark.parametrize(
    ("name", "recipe", "count"),
    [
        ("ablation", "quickstart", 12),
        ("ablation", "s2anet-r50-dota", 12),
        ("alignment", "quickstart", 9),
        ("redet", "redet-quickstart", 12),
        ("ssdd-ablation", "ssdd-cpu", 12),
        ("ssdd-redet", "ssdd-cpu", 1),
        ("learning-rate", "quickstart", 0),
    ],
)
def test_shipped_sweeps_are_valid_and_have_distinct_trials(name, recipe, count, tmp_path):
    plan = create_plan(tmp_path, find_shipped_file("sweep", name).read_text(), recipe)
    assert len({repr(trial.params) for trial in plan.trials}) == count
    assert check_plan(plan).concurrent_runs >= 1


def test_trials_are_the_product_of_variants_grid_and_seeds(tmp_path):
    text = "set: {train: {steps: 5}}\nseeds: [3, 4]\nvariants:\n  a:\n  b: {model: {arf: false}}\n"
    text += "grid: {train.lr: [1e-4, 1]}"
    trials = create_plan(tmp_path, text).trials
    assert len(trials) == 8 and trials[6].name == "b train.lr=0.0001, seed 4"
    model, train = trials[6].params.model, trials[6].params.train
    assert (model.arf, model.channels, train.lr, train.steps, train.seed) == (False, 48, 1e-4, 5, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [1]", ":1: seed is not a setting: did you mean seeds?"),
        (
            "variants:\n  a: {}\n  b:\n    model.arn: true\n    model.ark: false",
            ":5: variants.b.model.ark is not a setting",
        ),
        ("grid:\n  train.lr: [1, -1]", ":2: grid.train.lr must be above 0"),
        (
            "\ngrid: {tile.size: [256, 512]}",
            ":2: grid.tile.size cannot be swept, as all trials share the prepared data",
        ),
        ("set: {data: {source: x}}", "dvc exp run -S data.source="),
        ("search: {train.lr: {log_uniform: [0, 1]}}", ":1: search.train.lr must be {choice"),
        ("search: {train.momentum: {uniform: [0.5, 1.5]}}", ":1: search.train.momentum must be at least 0 and below 1"),
        ("variants: {a: {}}\nbaseline: b", ":2: baseline must name a variant"),
        ("resources: {workers: 3}", "does not divide the 1 micro-batches"),
        ("resources: {cpus: 4096}", "requires 4096 CPUs"),
        ("variants: {a: {model.backbone: resnet19}}", "a: model.backbone is neither a timm model nor a ReResNet"),
        ("variants: {a: {model.box_loss: 'mine:loss'}}", "there is no plugins/mine.py"),
        ("variants: {a: {model.backbone: 'example:PlainBackbone'}}", "unexpected keyword argument 'channels'"),
    ],
)
def test_invalid_sweep_raises_before_any_trial(text, message, tmp_path):
    shutil.copytree(ROOT / "plugins", tmp_path / "plugins")
    with pytest.raises(InputError, match=re.escape(message)):
        check_plan(create_plan(tmp_path, text))


def test_sweep_file_with_bom_and_crlf_gives_the_same_trials(tmp_path):
    text = "# réglages\n\nvariants:\n  été: {train.lr: 1e-4}\n"
    assert create_plan(tmp_path, "\ufeff" + text.replace("\n", "\r\n")).trials == create_plan(tmp_path, text).trials


def test_confidence_interval_matches_welch_t_test():
    scores, baseline = [0.75, 0.72, 0.74], [0.70, 0.69, 0.72, 0.68]
    expected = stats.ttest_ind(scores, baseline, equal_var=False).confidence_interval(0.95)
    assert compare_scores(scores, baseline)[1:3] == pytest.approx(tuple(expected))
    verdicts = [
        compare_scores(*pair)[3]
        for pair in [(scores, baseline), (baseline, scores), (scores[:2], baseline), (scores[:1], baseline)]
    ]
    assert verdicts == ["better", "worse", "within the noise", "one seed: noise unknown"]
