import pytest
from helpers import run_command, write_scene


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train", "no params.yaml here"),
        ("init x --recipe quikstart", "did you mean quickstart?"),
        ("init x --set data.source=nowhere", "nowhere does not exist"),
        ("convert nowhere out", "nowhere does not exist"),
        ("convert . .", "would overwrite the labels"),
        ("merge labelTxt/a.txt labelTxt", "would overwrite the detections"),
        ("export labelTxt/a.txt ./labelTxt/a.txt", "would overwrite the weights"),
        ("import-weights labelTxt/a.txt labelTxt/a.txt", "would overwrite the checkpoint"),
        ("tile . out --size 100", "gap must be at least 0 and below the size"),
        ("merge nowhere.zip out", "nowhere.zip: No such file"),
        ("evaluate --truth labelTxt --detections images", "no file named Task1_CLASS.txt"),
        ("predict labelTxt/a.txt images --out out", "not a valid rotdet weights file"),
        ("predict labelTxt/a.txt images --out out --device gpu", "device"),
        ("predict nowhere.safetensors images --out out", "nowhere.safetensors"),
    ],
)
def test_invalid_input_gives_one_line_error(command, message, tmp_path):
    write_scene(tmp_path, "a", "10 10 50 10 50 30 10 30 ship 0\n", (64, 64))
    (line,) = run_command("rotdet", *command.split(), cwd=tmp_path, expect_failure=True).stderr.splitlines()
    assert line.startswith("error: ") and message in line
