"""Tests downloads from a loopback server, with archives that have the layout of the real ones."""

import gzip
import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from helpers import REAL_DATA, needs_real_data

from rotdet.config.data import DataSettings, GeneratedSettings
from rotdet.data.raster.images import encode_image
from rotdet.data.reader import DatasetReader
from rotdet.data.sources import releases
from rotdet.data.sources.download import RemoteFile, fetch_file
from rotdet.data.sources.provider import provide_source
from rotdet.utils.archives import read_archive
from rotdet.utils.errors import InputError

ORIENTED = b"imagesource:GoogleEarth\r\ngsd:0.1\r\n10 5 30 10 27 20 7 15 ship 0\r\n"
AXIS_ALIGNED = b"7.0 5.0 30.0 5.0 30.0 20.0 7.0 20.0 ship 0\n"
IMAGE = encode_image(np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8), ".png")


def pack_archive(name, members):
    content = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for path, data in members.items():
                archive.writestr(path, data)
    else:
        with tarfile.open(fileobj=content, mode="w") as archive:
            for path, data in members.items():
                member = tarfile.TarInfo(path)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    # Without mtime=0, packing the same members twice can give two digests.
    return content.getvalue() if name.endswith(".zip") else gzip.compress(content.getvalue(), mtime=0)


class Server(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.break_after, self.ranges = {}, [], None, True

    def add_file(self, name, content, checksum=True):
        self.files[f"/{name}"] = content
        return RemoteFile(
            name,
            f"http://127.0.0.1:{self.server_port}/{name}",
            hashlib.sha256(content).hexdigest() if checksum else None,
        )


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.ranges else 0
        self.server.requests.append((self.path, start))
        if self.path not in self.server.files:
            return self.send_error(404)
        content = self.server.files[self.path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.break_after])
        self.server.break_after = None

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def small_dota(server, monkeypatch):
    """The real release catalog, with each archive on the local server and containing one scene."""

    def get_stem(remote):
        return "P" + hashlib.sha256(remote.name.encode()).hexdigest()[:4]

    def add_file(remote, members):
        return server.add_file(remote.name, pack_archive(remote.name, members), remote.sha256 is not None)

    catalog = {}
    for name, release in releases.RELEASES.items():
        for split, real in release.items():
            images = tuple(add_file(part, {f"{split}/images/{get_stem(part)}.png": IMAGE}) for part in real.images)
            directory = f"{split}/annotations/version2.0/" if name == "dota-v2.0" else ""
            labels = real.labels and add_file(
                real.labels, {f"{directory}{get_stem(part)}.txt": ORIENTED for part in real.images}
            )
            catalog.setdefault(name, {})[split] = releases.Split(images, labels, len(images))
    monkeypatch.setattr(releases, "RELEASES", catalog)
    return catalog


def summarize_scenes(workspace):
    return [
        (scene.split, len(scene.quads))
        for scene in DatasetReader(need_images=True).read(workspace / "data/source").scenes
    ]


def test_release_download_prints_terms_and_replaces_previous_release(small_dota, server, tmp_path, capsys):
    provide_source(DataSettings(source="dota-v1.0"), ["train", "val", "test"], tmp_path)
    assert "academic use only" in capsys.readouterr().err
    assert summarize_scenes(tmp_path) == [("test", 0), ("test", 0), ("train", 1), ("val", 1)]
    provide_source(DataSettings(source="dota-v2.0"), ["train", "val"], tmp_path)
    assert summarize_scenes(tmp_path) == [("train", 1), ("train", 1), ("val", 1), ("val", 1)]
    provide_source(DataSettings(source="dota-v1.5"), ["train"], tmp_path)
    assert summarize_scenes(tmp_path) == [("train", 1)]
    assert len(server.requests) == len(set(server.requests))


def test_axis_aligned_labels_raise_before_image_download_and_can_be_replaced(small_dota, server, tmp_path):
    split = small_dota["dota-v2.0"]["val"]
    (tmp_path / "a.tar.gz").write_bytes(server.files[f"/{split.labels.name}"])
    names = [member.name for member, _ in read_archive(tmp_path / "a.tar.gz", ".txt")]
    small_dota["dota-v2.0"]["val"] = replace(
        split, labels=server.add_file("bad.tar.gz", pack_archive("", dict.fromkeys(names, AXIS_ALIGNED)))
    )
    with pytest.raises(InputError, match=r"not oriented.*archives/dota-v2\.0_labels_val\.zip"):
        provide_source(DataSettings(source="dota-v2.0"), ["val"], tmp_path)
    assert server.requests == [("/bad.tar.gz", 0)]
    (tmp_path / "data/archives/dota-v2.0_labels_val.zip").write_bytes(
        pack_archive(".zip", dict.fromkeys(names, ORIENTED))
    )
    provide_source(DataSettings(source="dota-v2.0"), ["val"], tmp_path)
    assert summarize_scenes(tmp_path) == [("val", 1), ("val", 1)]


@needs_real_data
def test_real_oriented_labels_pass_and_axis_aligned_labels_raise():
    split = releases.RELEASES["dota-v1.0"]["val"]
    assert len(releases._read_checked_labels(split, REAL_DATA / "dota-v1.0-val-labels/labelTxt.zip")) == 458
    with pytest.raises(InputError, match="not oriented"):
        releases._read_checked_labels(split, REAL_DATA / "dota-v1.0-val-labels/Val_Task2_gt.zip")


@pytest.mark.parametrize("ranges", [True, False])
def test_interrupted_download_resumes(server, ranges, tmp_path):
    server.break_after, server.ranges = 200_000, ranges
    assert fetch_file(server.add_file("a.tar.gz", IMAGE), tmp_path).read_bytes() == IMAGE
    assert len(server.requests) == 2 and (server.requests[1][1] > 100_000) == ranges


def test_download_error_names_url_and_destination(server, tmp_path):
    valid = server.add_file("a.zip", b"<html>Quota exceeded</html>")
    for remote, message in [
        (replace(valid, sha256="0" * 64), "wrong SHA-256"),
        (replace(valid, sha256=None), "not a zip"),
        (replace(valid, url=valid.url + "x"), "404"),
    ]:
        with pytest.raises(InputError, match=f"{message}.*Fetch {remote.url} manually and save it as {tmp_path}/a.zip"):
            fetch_file(remote, tmp_path)
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".zip", ".tar.gz"])
@pytest.mark.parametrize(
    ("member", "size", "message"),
    [("../a.txt", 1, "outside"), ("/tmp/a.txt", 1, "outside"), ("a.txt", 20_000_000, "size")],
)
def test_path_traversal_and_decompression_bombs_raise(suffix, member, size, message, tmp_path):
    (tmp_path / f"a{suffix}").write_bytes(pack_archive(suffix, {member: bytes(size)}))
    with pytest.raises(InputError, match=message):
        list(read_archive(tmp_path / f"a{suffix}", ".txt"))


def test_user_files_in_raw_directory_are_preserved(tmp_path):
    def generate(count):
        provide_source(DataSettings(generated=GeneratedSettings(train_scenes=count, side=128)), ["train"], tmp_path)

    generate(2)
    user_file = tmp_path / "data/raw/train/images/train0002.png"
    user_file.write_bytes(b"mine")
    generate(1)
    assert sorted(path.name for path in user_file.parent.iterdir()) == ["train0000.png", "train0002.png"]
    with pytest.raises(InputError, match="would be overwritten"):
        generate(3)
    assert user_file.read_bytes() == b"mine"
