"""The directory of one experiment: its settings, and the paths of its files."""

import fcntl
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rotdet.config.model import get_plugin_references
from rotdet.config.params import Params
from rotdet.data.sources.provider import KNOWN_SOURCES, SUBMISSION
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError, require
from rotdet.utils.fingerprint import fingerprint_value, hash_file
from rotdet.utils.logging import log_message
from rotdet.utils.outputs import Output, refuse_replacing
from rotdet.utils.storage import StorageDirectory
from rotdet.utils.tensor_files import WEIGHTS_FORMAT, has_format, have_same_tensors

_STAGE_OUTPUTS = (
    "data/labels.npz",
    "data/links",
    "data/tiles",
    "data/validation.sha256",
    "results/data",
    "results/model.safetensors",
    "results/run.json",
    "results/detections",
    "results/submission",
    "results/metrics.json",
    "results/plots",
    "results/report",
    "results/sweeps",
)


@dataclass
class Workspace:
    """A root directory and the settings that apply to it."""

    root: Path
    params: Params
    is_copy: bool = False  # it holds only the files that were sent to another machine, as a cluster job's does
    overwrite: bool = False  # the stages may replace files that rotdet did not write
    overridden_keys: Collection[str] = ()  # the dotted keys that were set on the command line

    def __post_init__(self) -> None:
        self.root = self.root.absolute()
        self.is_copy |= (self.root / SUBMISSION).exists()
        self.overwrite |= self.is_copy  # a copy holds none of the user's originals
        self.data, self.results = self.root / "data", self.root / "results"
        self.plugins, self.runs = self.root / "plugins", self.root / "runs"
        self.source, self.labels, self.tiles = self.data / "source", self.data / "labels.npz", self.data / "tiles"
        self.weights, self.run_record = self.results / "model.safetensors", self.results / "run.json"
        self.detections, self.metrics = self.results / "detections", self.results / "metrics.json"

    @property
    def storage(self) -> StorageDirectory:
        """The location that run.storage names, by default the root."""
        return StorageDirectory(self.params.run.storage or str(self.root))

    @property
    def run_store(self) -> StorageDirectory:
        """Where runs keep their checkpoints and weights."""
        return self.storage / "runs"

    @property
    def start_copy(self) -> Path:
        """The path of ``train.start_from`` on a machine that received a copy of it."""
        return self.data / "start" / f"{fingerprint_value(self.params.train.start_from)[:16]}.safetensors"

    @property
    def start_from(self) -> Path | None:
        """The file that ``train.start_from`` names, on this machine."""
        if not self.params.train.start_from:
            return None
        original = self.root / Path(self.params.train.start_from).expanduser()
        return self.start_copy if self.is_copy and self.start_copy.exists() else original

    def get_plugin_files(self) -> list[Path]:
        """Return the files in plugins/ that the settings name."""
        files = set()
        for key, reference in get_plugin_references(self.params.model).items():
            path = self.plugins / f"{reference.partition(':')[0]}.py"
            require(path.is_file(), f"model.{key}", f"names a plug-in, but there is no plugins/{path.name}")
            files.add(path)
        return sorted(files)

    def require_stage_output(self, stage: str, path: Path) -> Path:
        """Return path, or raise an error that names the stage which writes it."""
        if not path.exists():
            raise InputError(f"{path.relative_to(self.root)} is missing: run `rotdet {stage}` first, or `dvc repro`")
        return path

    def check_inputs(self) -> None:
        """Raise if data.source or train.start_from lies where a stage writes."""
        source = None if self.params.data.source in KNOWN_SOURCES else Path(self.params.data.source).expanduser()
        for key, path in (("data.source", source), ("train.start_from", self.start_from)):
            resolved = (self.root / (path or "")).resolve()
            for output in [(self.root / name).resolve() for name in _STAGE_OUTPUTS] if path else ():
                overlaps = resolved.is_relative_to(output) or output.is_relative_to(resolved)
                require(
                    not overlaps, key, f"overlaps {output}, which rotdet replaces; keep the two in separate directories"
                )

    def claim_outputs(self, other_names: Iterable[str] = ()) -> None:
        """Raise if a path that the stages write is in use. From then on the workspace owns these paths."""
        paths = [self.root / name for name in (*other_names, "data/raw/source.json", *_STAGE_OUTPUTS)]
        if self.source.resolve() != (self.root / self.params.data.source).resolve():
            paths.append(self.source)
        for path in () if self.overwrite else paths:
            if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
                raise InputError(
                    f"{path} exists, and rotdet would write there; move it, use another directory, or pass --overwrite"
                )
        for path in (self.results / "data", self.results / "report"):
            if not path.exists():  # a file that appears there later is the user's
                Output(path).write_manifest({})

    def open_output(self, path: Path, versioned: bool = False) -> Output:
        """Return the guard for a stage's output directory.

        DVC restores a versioned output without its manifest, so there the stage's own file names are always replaced.
        The same holds in a clone, or in a workspace of an earlier release, where no manifest exists yet.
        """
        output = Output(path, self.overwrite or versioned)
        output.overwrite |= not output.manifest_path.exists()
        return output

    def preserve_weights(self) -> None:
        """Call before replacing results/model.safetensors: copy it into runs/ unless a run there has it already."""
        if self.overwrite or not self.weights.exists():
            return
        if not has_format(self.weights, WEIGHTS_FORMAT):
            refuse_replacing([self.weights])
        newest_first = sorted(self.runs.glob("*/*.safetensors"), key=lambda path: -path.stat().st_mtime)
        if not any(have_same_tensors(self.weights, path) for path in newest_first):
            backup = self.runs / "replaced" / f"{hash_file(self.weights)[:16]}.safetensors"
            write_atomically(backup, self.weights.read_bytes())
            log_message(f"the previous results/model.safetensors is kept as {backup.relative_to(self.root)}")

    @contextmanager
    def lock_data(self, for_writing: bool = False) -> Iterator[None]:
        """Keep the prepared data from changing while any command reads it. Raises instead of waiting."""
        self.data.mkdir(parents=True, exist_ok=True)
        with (self.data / ".lock").open("a+b") as file:
            with suppress(OSError):  # a file system without locks; readers also check fingerprints
                try:
                    fcntl.flock(file, (fcntl.LOCK_EX if for_writing else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                except BlockingIOError:
                    activity = "using" if for_writing else "rewriting"
                    raise InputError(
                        f"another command is {activity} {self.data}; repeat this one when it ends"
                    ) from None
            yield
