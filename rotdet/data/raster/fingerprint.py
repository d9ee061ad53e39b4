"""The fingerprint of an image includes the sidecar files from which GDAL reads its mask and georeference."""

from pathlib import Path

from rotdet.utils.fingerprint import fingerprint_value, hash_file


def list_image_files(image: Path) -> list[Path]:
    """Return the image, followed by those of its sidecar files that exist."""
    suffix = image.suffix.lower()
    replaced = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", ".tab", ".prj", ".aux")
    appended = (".aux.xml", ".msk", ".ovr")
    names = [f"{image.stem}{text}" for ending in replaced for text in (ending, ending.upper())]
    names += [f"{image.name}{text}" for ending in appended for text in (ending, ending.upper())]
    return [image, *(path for name in names if (path := image.with_name(name)).is_file())]


def fingerprint_image(image: Path) -> str:
    """Return a digest that changes with the pixels, the mask or the georeference."""
    return fingerprint_value([hash_file(path) for path in list_image_files(image)])
