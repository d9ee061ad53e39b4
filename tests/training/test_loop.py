import copy
import math
from dataclasses import replace

import pytest
import torch
from helpers import TINY_SETTINGS, GeneratedSamples, assert_close, create_tiny_model
from short_run import SHORT_SETTINGS, run_one_of_two_workers, train_briefly

from rotdet.config.training import TrainSettings
from rotdet.training.batches import collate_samples
from rotdet.training.loop import ALGORITHM_VERSION, TrainingLoop
from rotdet.training.optimizer import compute_learning_rate
from rotdet.training.step import TrainingStep
from rotdet.training.stopping import TrainingStopped
from rotdet.utils.errors import InputError
from rotdet.utils.storage import StorageDirectory


def test_default_learning_rate_schedule_matches_the_paper():
    rates = [compute_learning_rate(TrainSettings(), step, 12000) for step in (0, 250, 500, 7999, 8000, 11000)]
    assert rates == pytest.approx([0.01 / 3, 0.02 / 3, 0.01, 0.01, 0.001, 0.0001])


@pytest.mark.parametrize("has_private_protocol", [True, False])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_steps_match_torch_gradient_clipping_and_optimizer(optimizer, has_private_protocol):
    settings, samples = replace(SHORT_SETTINGS, optimizer=optimizer, clip_norm=0.5, lr=1e-3), GeneratedSamples(2, 128)
    model, reference = (create_tiny_model(freeze_norm=True).train() for _ in range(2))
    training_step, batch = TrainingStep(model, settings), [samples.load_sample(index, [0]) for index in range(2)]
    assert training_step.optimizer._step_supports_amp_scaling
    training_step.optimizer._step_supports_amp_scaling = has_private_protocol
    options = {"momentum": 0.9} if optimizer == "sgd" else {}
    reference_optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer](
        reference.parameters(), 1e-3, weight_decay=1e-4, **options
    )
    for step in range(2):
        assert (
            training_step.run(step, 1e-3, enumerate(collate_samples([sample]) for sample in batch))["grad_norm"] > 0.5
        )
        reference_optimizer.zero_grad()
        for pixels, boxes, labels in batch:
            (
                sum(reference([pixels.permute(2, 0, 1) / 255], [{"boxes": boxes, "labels": labels}]).values()) / 2
            ).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        reference_optimizer.step()
    for start, actual, expected in zip(
        create_tiny_model().parameters(), model.parameters(), reference.parameters(), strict=True
    ):
        assert (actual - expected).norm() <= 0.02 * (expected - start).norm() + 1e-6


@pytest.mark.parametrize(("name", "optimizer"), [("s2anet", "sgd"), ("redet", "adamw")])
def test_resume_skips_truncated_checkpoint_and_gives_same_weights(name, optimizer, tmp_path):
    settings, steps = replace(SHORT_SETTINGS, optimizer=optimizer, lr=1e-3), []
    uninterrupted = train_briefly(tmp_path, name, settings)
    older, newest = sorted(tmp_path.iterdir())
    newest.write_bytes(newest.read_bytes()[:-9])
    resumed = train_briefly(tmp_path, name, settings, report=lambda row: steps.append(row["step"]), loader_processes=1)
    assert older.name == "step-000000004.safetensors" and steps == [6]
    assert all(torch.equal(uninterrupted[key], resumed[key]) for key in uninterrupted if "num_batches" not in key)


@pytest.mark.parametrize("name", ["s2anet", "redet"])
def test_two_workers_match_one_worker_including_empty_tiles(name, tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(run_one_of_two_workers, (tmp_path, name), 2, start_method="spawn")
    single_worker = train_briefly(tmp_path / "one", name)
    torch.set_num_threads(threads)
    for rank in range(2):
        for key, value in torch.load(tmp_path / f"{rank}.pt").items():
            if value.is_floating_point():
                assert_close(value, single_worker[key], atol=1e-6)
    with pytest.raises(InputError, match="is 3, which does not divide the 4 micro-batches"):
        TrainSettings().check_workers(3)


def create_diverging_model(steps):
    model, calls = create_tiny_model(), iter(range(1000))
    model.backbone.register_forward_pre_hook(
        lambda _, inputs: (inputs[0] * (math.nan if next(calls) // 2 in steps else 1),)
    )
    return model


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_non_finite_step_is_skipped_counted_and_logged(optimizer, tmp_path, capsys):
    model = create_diverging_model({0, 3})
    progress = TrainingLoop(
        model,
        GeneratedSamples(2, 128),
        replace(SHORT_SETTINGS, optimizer=optimizer, lr=1e-3),
        StorageDirectory(str(tmp_path)),
    ).run()
    assert progress.skipped == 2 and math.isfinite(progress.history[-1]["loss"])
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert "step 4 was skipped: its loss or gradient is not finite on the tiles scene" in capsys.readouterr().err


def test_repeated_non_finite_steps_stop_the_run(tmp_path):
    with pytest.raises(InputError, match=r"3 steps in a row, last at step 4 on the tiles scene\d, scene\d"):
        TrainingLoop(
            create_diverging_model(range(1, 9)),
            GeneratedSamples(2, 128),
            replace(SHORT_SETTINGS, most_bad_steps=3),
            StorageDirectory(str(tmp_path)),
        ).run()


def test_best_weights_survive_a_stop_between_reports(tmp_path):
    settings, states, calls = replace(SHORT_SETTINGS, keep="best"), [], iter(range(99))

    def validate(model):
        states.append(copy.deepcopy(model.state_dict()))
        return {"map": [0.7, 0.2, 0.5][len(states) - 1]}

    with pytest.raises(TrainingStopped, match="at step 3 of 6"):
        train_briefly(tmp_path, settings=settings, validate=validate, should_stop=lambda: next(calls) == 2)
    rows, uninterrupted_rows = [], []
    kept = train_briefly(tmp_path, settings=settings, validate=validate, report=rows.append)
    assert all(torch.equal(kept[key], states[0][key]) for key in kept)
    train_briefly(tmp_path / "uninterrupted", report=uninterrupted_rows.append)
    assert [row["loss"] for row in rows] == [row["loss"] for row in uninterrupted_rows[1:]]


def test_optimizer_state_is_loaded_by_parameter_name():
    first, second = create_tiny_model(), create_tiny_model()
    head = second.head
    head.fam_classify = head._modules.pop("fam_classify")  # now registered last
    assert list(first.state_dict()) != list(second.state_dict())
    source, target = TrainingStep(first, SHORT_SETTINGS), TrainingStep(second, SHORT_SETTINGS)
    source.run(0, 1e-3, enumerate([collate_samples([GeneratedSamples(1).load_sample(0, [0])])]))
    target.load_state(source.get_state())
    assert source.optimizer.state[first.head.fam_classify.output.weight]["momentum_buffer"].any()
    for name, parameter in first.named_parameters():
        expected = source.optimizer.state[parameter]["momentum_buffer"]
        assert torch.equal(target.optimizer.state[second.get_parameter(name)]["momentum_buffer"], expected)


RECORDED_LOSSES = {1: {"s2anet": 4.9422, "retinanet": 0.78403, "redet": 2.0984}}


@pytest.mark.parametrize("name", TINY_SETTINGS)
def test_losses_match_those_recorded_for_algorithm_version(name, tmp_path):
    """If this fails, raise ALGORITHM_VERSION and add its losses. Do not edit those of an existing version."""
    rows = []
    train_briefly(tmp_path, name, report=rows.append)
    assert rows[-1]["loss"] == pytest.approx(RECORDED_LOSSES[ALGORITHM_VERSION][name], rel=2e-3)
