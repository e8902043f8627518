import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from bigbatch import BigbatchError
from bigbatch.data import DataUnavailable, get_data_directory
from bigbatch.data.download import RemoteFile, fetch_file
from bigbatch.data.mnist import load_mnist


@pytest.fixture
def server(monkeypatch, idx_files):
    """Serve `files` on loopback. While `truncate` is set, send only half of each response body."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.requests.append(self.path)
            if (content := http_server.files.get(self.path[1:])) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write(content[: len(content) // 2] if http_server.truncate else content)

        def log_message(self, *_): ...

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.files, http_server.requests, http_server.truncate = dict(idx_files), [], False
        http_server.remotes = {
            name[:-3]: RemoteFile(
                f"http://127.0.0.1:{http_server.server_port}/{name}", f"md5:{hashlib.md5(data).hexdigest()}"
            )
            for name, data in idx_files.items()
        }
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield http_server
        http_server.shutdown()


def test_files_are_downloaded_once(server, tmp_path):
    for _ in range(2):
        assert load_mnist("MNIST", server.remotes, tmp_path, True).train.data[1].tolist() == [0, 1, 2, 3, 4, 5]
    assert len(server.requests) == 4


@pytest.mark.parametrize("fault", ["truncated", "checksum", "not_found"])
def test_failed_download_leaves_no_file_and_can_be_retried(server, tmp_path, idx_files, fault):
    name = "train-images-idx3-ubyte"
    server.truncate = fault == "truncated"
    server.files = {"truncated": idx_files, "checksum": {f"{name}.gz": b"a login page"}, "not_found": {}}[fault]
    with pytest.raises(DataUnavailable, match="checksum" if fault == "checksum" else "failed"):
        fetch_file(server.remotes[name], tmp_path / "file", download=True)
    assert not list(tmp_path.iterdir())
    server.truncate, server.files = False, idx_files
    assert fetch_file(server.remotes[name], tmp_path / "file", download=True).read_bytes() == idx_files[f"{name}.gz"]


def make_mirrored_file(server):
    base_url = f"http://127.0.0.1:{server.server_port}"
    return RemoteFile(f"{base_url}/primary", f"md5:{hashlib.md5(b'data').hexdigest()}", (f"{base_url}/mirror",))


@pytest.mark.parametrize(
    ("primary_content", "expected_requests"),
    [(b"data", ["/primary"]), (None, ["/primary", "/mirror"]), (b"a login page", ["/primary", "/mirror"])],
)
def test_mirror_is_used_only_if_the_primary_url_fails(server, tmp_path, primary_content, expected_requests):
    server.files = {"primary": primary_content, "mirror": b"data"}
    assert fetch_file(make_mirrored_file(server), tmp_path / "file", download=True).read_bytes() == b"data"
    assert server.requests == expected_requests


def test_mirror_is_verified_and_every_failure_is_reported(server, tmp_path):
    server.files = {"mirror": b"other data"}
    with pytest.raises(DataUnavailable, match=r"failed \(HTTPError\), and from 127.0.0.1:\d+ did not match"):
        fetch_file(make_mirrored_file(server), tmp_path / "file", download=True)
    assert not list(tmp_path.iterdir())


def test_corrupt_file_raises_and_is_not_replaced(server, tmp_path):
    corrupt_path = tmp_path / "MNIST/raw/train-images-idx3-ubyte.gz"
    corrupt_path.parent.mkdir(parents=True)
    corrupt_path.write_bytes(b"corrupt")
    with pytest.raises(BigbatchError, match=corrupt_path.name) as exc_info:
        load_mnist("MNIST", server.remotes, tmp_path, True)
    assert not isinstance(exc_info.value, DataUnavailable)
    assert corrupt_path.read_bytes() == b"corrupt"


@pytest.mark.parametrize(
    "name", ["mnist", "fashion-mnist", "cifar10", "cifar100", "timit", "spoken-digits", "shakespeare"]
)
def test_missing_data_raises_data_unavailable(load_data, tmp_path, name):
    with pytest.raises(DataUnavailable, match="missing"):
        load_data(name, data_dir=str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_data_dir_overrides_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("BIGBATCH_DATA", str(tmp_path / "a"))
    assert (get_data_directory(), get_data_directory(tmp_path / "b")) == (tmp_path / "a", tmp_path / "b")
