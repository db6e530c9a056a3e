"""Real servers on loopback: one for HTTP, which counts the bytes that it sends, and one for S3."""

import atexit
import contextlib
import functools
import http.server
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from tenacity import Retrying, stop_after_delay, wait_fixed


class _Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        if not path.exists():
            return self.send_error(404)
        data = path.read_bytes()
        with server.lock:
            server.requests += 1
            fails = server.requests in server.failing
        if fails:
            return self.send_error(503)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if server.has_ranges else None
        data = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        with server.lock:
            server.sent += len(data)
        self.wfile.write(data)


@contextlib.contextmanager
def http_server(folder, has_ranges=True):
    """Has `url`, and `sent` bytes. Requests whose numbers are in `failing` get an error."""
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(_Files, directory=Path(folder).absolute())
    )
    vars(server).update(has_ranges=has_ranges, sent=0, requests=0, failing=(), lock=threading.Lock())
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.socket.listen(256)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


_KEY, _SECRET = "test", "secret-of-the-test"


class S3Server:
    """SeaweedFS, with a bucket named `bucket` and no right to others. It can be killed and started again."""

    def __init__(self, folder):
        self.program = shutil.which("weed", path=Path(sys.prefix, "seaweedfs", "bin")) or shutil.which("weed")
        if self.program is None:
            pytest.skip("needs SeaweedFS's `weed`: see CONTRIBUTING.md")
        self.folder, self.process = Path(folder), None
        with contextlib.ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
            names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
            self.ports = {name: probe.getsockname()[1] for name, probe in zip(names, probes, strict=True)}
        self.url = f"http://127.0.0.1:{self.ports['s3.port']}"
        user = {"name": "test", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin:bucket"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        flags = {"dir": ".", "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": "s3.json", "s3.port.iceberg": 0}
        flags |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 256, "volume.max": 40, **self.ports}
        with (self.folder / "log").open("a") as log:
            words = [self.program, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
            self.process = subprocess.Popen(words, cwd=self.folder, stdout=log, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def client(self, monkeypatch):
        """Points every client at this server, and yields a file system for it once the bucket is there and empty."""
        import s3fs

        settings = {"ENDPOINT_URL": self.url, "ACCESS_KEY_ID": _KEY, "SECRET_ACCESS_KEY": _SECRET}
        for name, value in (settings | {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            store = s3fs.S3FileSystem()
            for attempt in Retrying(stop=stop_after_delay(120), wait=wait_fixed(0.2), reraise=True):
                with attempt:  # it answers before it can write
                    if store.exists("bucket"):  # whose folders would outlast their files
                        store.rm("bucket", recursive=True)
                    store.mkdir("bucket")
                    store.pipe_file("bucket/ready", b"?")
            store.rm_file("bucket/ready")
            yield store
        finally:
            s3fs.S3FileSystem.clear_instance_cache()


@functools.cache
def _lasting_server():
    """One for the whole process, as it takes seconds to start."""
    server = S3Server(folder := tempfile.mkdtemp())
    server.start()
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.kill)
    return server


def s3_server(monkeypatch):
    return _lasting_server().client(monkeypatch)
