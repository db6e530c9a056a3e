"""Real servers on loopback, which count the bytes that they send."""

import contextlib
import functools
import http.server
import logging
import re
import threading
from pathlib import Path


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


@functools.cache
def _s3_port():
    """One server lasts for the whole process, as stopping it takes half a second."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    return server.get_host_and_port()[1]


@contextlib.contextmanager
def s3_server(monkeypatch):
    """moto's, with an empty bucket named `bucket`. Yields a file system for it."""
    import s3fs

    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_s3_port()}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "secret-of-the-test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        store = s3fs.S3FileSystem()
        if store.exists("bucket"):
            store.rm("bucket", recursive=True)
        store.mkdir("bucket")
        yield store
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
