"""scripts/fetch-originals, against a server on loopback that has GitHub's layout."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

PINS = json.loads((Path(__file__).parents[2] / "reference/assay_reference/pins.json").read_text())
NAMES = {f"/{pin['repository']}/{pin['commit']}/{pin['path']}": name for name, pin in PINS.items()}
# Faults are put in the last file, so that four good ones have already arrived.
LAST = list(NAMES)[-1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        source = self.server.sources[NAMES[self.path]]
        with suppress(ConnectionError):
            (self.server.fault if self.path == LAST else Handler.send)(self, source)

    def send(self, body, length=None):
        self.send_response(200)
        self.send_header("Content-Length", length or len(body))
        self.end_headers()
        self.wfile.write(body)

    def trickle(self, source):
        self.send(b"", len(source))
        for byte in source:
            self.wfile.write(bytes([byte]))
            time.sleep(0.1)


@pytest.fixture
def server():
    if "ASSAY_ORIGINALS" not in os.environ:
        pytest.skip("ASSAY_ORIGINALS is not set")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sources = {n: Path(os.environ["ASSAY_ORIGINALS"], n).read_bytes() for n in PINS}
        server.fault, server.requests = Handler.send, 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(checkout, server):
    # With -S there are no packages, as on a machine that has not been set up.
    python = checkout.parent / "bare-python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    environment = os.environ | {"ASSAY_PYTHON": python, "no_proxy": "*"}

    def run(*arguments):
        url = f"http://127.0.0.1:{server.server_port}/"
        command = [checkout / "scripts/fetch-originals", "--base-url", url, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_fetches_all_five_and_only_once(checkout, server, fetch):
    assert [fetch().returncode, fetch().returncode] == [0, 0]
    assert contents(checkout / "originals") == server.sources
    assert server.requests == 5


def test_it_repairs_a_folder_whole_or_not_at_all_and_keeps_other_files(tmp_path, server, fetch):
    folder = tmp_path / "my originals"
    folder.mkdir()
    before = dict.fromkeys([*PINS, "notes.txt"], b"mine")
    for name, content in before.items():
        (folder / name).write_bytes(content)
    server.fault = FAULTS["404"]
    assert fetch("--out", folder).returncode == 2
    assert contents(folder) == before
    server.fault = Handler.send
    assert fetch("--out", folder).returncode == 0
    assert contents(folder) == before | server.sources


def test_comments_and_line_endings_may_differ(server, fetch):
    server.fault = lambda reply, source: reply.send(b"# Hi\n" + source.replace(b"\n", b"\r\n"))
    assert fetch().returncode == 0


FAULTS = {
    "404": lambda reply, _: reply.send_error(404),
    "an HTML page": lambda reply, _: reply.send(b"\n<!DOCTYPE html><p>Sign in"),
    "truncated": lambda reply, source: reply.send(source[:-1], len(source)),
    "not Python source": lambda reply, _: reply.send(b"\x1f\x8b\0\0"),
    "missing or changed: whiten\n": lambda reply, source: reply.send(
        source + b"\ndef whiten(): pass\n"
    ),
    "other statements around": lambda reply, source: reply.send(source + b"\nprint('more')\n"),
    "over the limit": lambda reply, source: reply.send(source + b"#" * (1 << 20)),
    "the download failed": lambda reply, _: None,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_one_bad_file_is_named_with_its_cause_and_nothing_is_kept(checkout, server, fetch, cause):
    server.fault = FAULTS[cause]
    run = fetch()
    assert run.returncode == 2
    assert cause in run.stderr.partition(LAST)[2]
    assert set(os.listdir(checkout)) == {"scripts", "reference"}


def test_a_server_that_trickles_is_given_up_on(server, fetch):
    server.fault = Handler.trickle
    run = fetch("--timeout", "1")
    assert run.returncode == 2
    assert "within 1 s" in run.stderr
