import re
from dataclasses import asdict

import pytest
from helpers import ROOT

from rotdet.config.params import format_params, load_params, parse_overrides
from rotdet.pipeline.scaffold import create_workspace
from rotdet.recipes import find_shipped_file, get_template_path
from rotdet.utils.errors import InputError
from rotdet.utils.tables import write_csv
from rotdet.utils.yaml_files import read_mapping


def load_text(tmp_path, text, *overrides):
    (tmp_path / "params.yaml").write_text(text, encoding="utf-8", newline="")
    return load_params(tmp_path / "params.yaml", parse_overrides(overrides))


@pytest.mark.parametrize("recipe", sorted(get_template_path("recipes").iterdir()), ids=lambda path: path.stem)
def test_every_recipe_is_valid_and_round_trips_through_yaml(recipe, tmp_path):
    params = load_params(recipe)
    assert format_params(load_text(tmp_path, format_params(params))) == format_params(params)


def test_repository_params_match_the_quickstart_recipe():
    assert (
        (ROOT / "params.yaml")
        .read_text()
        .endswith(format_params(load_params(find_shipped_file("recipe", "quickstart"))))
    )


def test_every_setting_outside_run_is_a_stage_dependency():
    declared = {key for stage in read_mapping(ROOT / "dvc.yaml")["stages"].values() for key in stage["params"]}
    for section, settings in asdict(load_params(ROOT / "params.yaml")).items():
        for key in settings:
            assert bool({section, f"{section}.{key}"} & declared) == (section != "run"), key


def test_bom_crlf_empty_sections_and_scalar_lists_are_accepted(tmp_path):
    params = load_text(tmp_path, "\ufeff# réglages\r\n\r\ntile:\r\ntrain:\r\n  lr: 1e-4\r\nsplits: {train: train}\r\n")
    assert (params.train.lr, params.splits.train, params.tile.size) == (1e-4, ("train",), 1024)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: 1\n  epoch: 3\n", "3: train.epoch is not a setting: did you mean epochs?"),
        ("tile: {}\ntrian:\n  lr: 1\n", "2: trian is not a setting: did you mean train?"),
        ("model:\n  name: redet\n  riroy: true\n", "3: model.riroy is not a setting: did you mean riroi?"),
        ("data:\n  generated:\n    sead: 1\n", "3: data.generated.sead is not a setting: did you mean seed?"),
        ("model:\n  name: s2net\n", "2: model.name is not a detector: did you mean s2anet?"),
        ("model:\n\n  acl: aligned\n", "3: model.acl should be 'align', 'deform' or 'conv'"),
        ("train:\n  lr: fast\n", "2: train.lr should be a valid number"),
        ("train:\n  lr: -1\n", "2: train.lr must be above 0"),
        ("tile:\n  size: 128\n  gap: 128\n", "3: tile.gap must be at least 0 and below the size"),
        ("train:\n  lr: 1\n  lr: 2\n", "3: this is not valid YAML: found duplicate key"),
        ("train:\n\tlr: 1\n", "2: this is not valid YAML"),
        ("train: !!python/object/apply:os.getcwd []\n", "1: this is not valid YAML"),
    ],
)
def test_invalid_setting_raises_with_its_line_number(text, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(f"params.yaml:{message}")):
        load_text(tmp_path, text)


def test_overrides_are_applied_and_validated(tmp_path):
    params = load_text(
        tmp_path, "model: {arf: false, channels: 32}\n", "train.lr=1e-3", "model.name=redet", "tile.scales=[0.5, 1]"
    )
    assert (params.train.lr, params.model.backbone, params.model.channels, params.tile.scales) == (
        1e-3,
        "re_resnet50",
        32,
        (0.5, 1),
    )
    with pytest.raises(InputError, match=r"--set: train\.rate is not a setting"):
        load_text(tmp_path, "", "train.rate=1")


def test_too_many_yaml_aliases_raise(tmp_path):
    text = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    with pytest.raises(InputError, match="alias"):
        load_text(tmp_path, text)


def test_csv_escapes_spreadsheet_formulas(tmp_path):
    write_csv(tmp_path / "a.csv", [{"class": "=1+1", "ap": -0.5}])
    assert (tmp_path / "a.csv").read_text() == "class,ap\n'=1+1,-0.5\n"


@pytest.mark.parametrize("key", ["storage", "tracking_uri"])
def test_url_with_credentials_raises_without_printing_them(key, tmp_path):
    with pytest.raises(InputError, match="must hold no credentials") as error:
        load_text(tmp_path, f"run:\n  {key}: https://me:hunter2@host/path\n")
    assert "hunter2" not in str(error.value)


def test_directory_source_selects_the_finetune_recipe(tmp_path):
    assert create_workspace(tmp_path / "work", None, {"data.source": str(ROOT / "docs")}) == "finetune"
    assert load_params(tmp_path / "work/params.yaml").train.keep == "best"


def test_a_choice_is_read_in_any_letter_case(tmp_path):
    params = load_text(tmp_path, "model: {name: ReDet}\ntrain: {optimizer: AdamW}\n", "evaluate.metric=COCO")
    assert (params.model.name, params.train.optimizer, params.evaluate.metric) == ("redet", "adamw", "coco")
    assert load_text(tmp_path, "model: {arf: false}\n", "model.name=RetinaNet").model.name == "retinanet"
