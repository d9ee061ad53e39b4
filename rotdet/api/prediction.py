"""Predicts image files and writes the outputs, as `rotdet predict WEIGHTS INPUT...` does."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rotdet.data.layout import find_images
from rotdet.data.raster.reader import Raster
from rotdet.inference.cache import PredictionCache
from rotdet.inference.detector import Detector
from rotdet.inference.files import FileResults, detect_files
from rotdet.inference.maps import read_crs
from rotdet.inference.outputs import MAP_SUFFIXES, check_destination, save_detections
from rotdet.utils.errors import InputError
from rotdet.utils.files import has_suffix
from rotdet.utils.logging import log_message
from rotdet.utils.memory import reuse_freed_memory
from rotdet.utils.outputs import Output, get_sidecar_path

_OPTION_REQUIREMENTS = {
    "ranges": "--range applies to images of more than 8 bits",
    "metres_per_pixel": "--metres-per-pixel applies to georeferenced images",
}


@reuse_freed_memory()
def predict_files(
    weights: Path,
    sources: Sequence[Path],
    destination: Path | None,
    drawing_directory: Path | None = None,
    overwrite: bool = False,
    plugins: Sequence[Path] = (),
    **options: Any,
) -> None:
    """Write the outputs of every scene that can be predicted, and then raise if any could not.

    sources are images or directories of them, and options are those of ``Detector.load``.
    """
    images = find_images(sources)
    if drawing_directory and drawing_directory.resolve() in {path.parent.resolve() for path in images.values()}:
        raise InputError(f"{drawing_directory} contains the scenes themselves; draw into another directory")
    _check_options_apply(options, images.values())
    detector, model_files = Detector.load(weights, plugins=plugins, **options), [weights, *plugins]
    if "score" in options:  # it also replaces the thresholds of maps and drawn images
        detector.metadata = detector.metadata.with_options(thresholds=[options["score"]] * len(detector.classes))
    inputs, rejected = [*model_files, *images.values()], FileResults()
    if destination:
        check_destination(destination, detector.classes, overwrite, inputs)
    if drawing_directory:
        Output(drawing_directory, overwrite, inputs).check(f"{name}.jpg" for name in images)
    if destination and has_suffix(destination, *MAP_SUFFIXES):
        images = {name: path for name, path in images.items() if _is_georeferenced(path, rejected)}
    cache_directory = get_sidecar_path(destination or drawing_directory or Path(), "finished")
    results = detect_files(detector, images, PredictionCache(cache_directory, detector.metadata, model_files))
    scenes = list(results.detections.values())
    shown = list(map(detector.shown, scenes))
    if destination and scenes:
        written = shown if has_suffix(destination, ".csv", *MAP_SUFFIXES) else scenes  # scoring needs the low scores
        save_detections(written, destination, overwrite)
        log_message(f"wrote {sum(map(len, written))} detections in {len(scenes)} scenes to {destination}")
    if drawing_directory and scenes:
        from rotdet.inference.drawing import write_visualizations

        with Output(drawing_directory, overwrite).stage() as staged:
            write_visualizations(shown, staged)
        log_message(f"drew {len(scenes)} scenes into {drawing_directory}")
    results.errors += rejected.errors
    results.require_complete()


def _check_options_apply(options: dict[str, Any], images: Iterable[Path]) -> None:
    """Raise for an option that affects none of the images."""
    unused = {key: message for key, message in _OPTION_REQUIREMENTS.items() if options.get(key)}
    for path in images:
        if not unused:
            return
        with suppress(InputError, OSError), Raster(path) as raster:  # prediction reports an unreadable file
            applies = {"ranges": raster.is_deep, "metres_per_pixel": raster.georeference}
            unused = {key: message for key, message in unused.items() if not applies[key]}
    for message in unused.values():
        raise InputError(f"{message}, and no input is one")


def _is_georeferenced(path: Path, rejected: FileResults) -> bool:
    try:
        read_crs(path)
    except (InputError, OSError) as error:
        rejected.add_error(error)
        return False
    return True
