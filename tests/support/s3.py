"""An S3 server on loopback. A test module gets its fixtures with `pytest_plugins = ["tests.support.s3"]`."""

import logging
import threading
import uuid
from dataclasses import dataclass, field

import pytest

_BUSY = b"<Error><Code>ServiceUnavailable</Code><Message>Try again</Message></Error>"
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


@dataclass
class S3Server:
    """moto, behind a switch that makes requests fail."""

    url: str = ""
    outages: int = 0
    """How many of the next requests get a 503."""
    cut_answers: int = 0
    """How many of the next downloads break off after their first byte."""
    lost_upload_answers: int = 0
    """How many of the next uploads are stored, and get a 503 all the same."""
    denied_methods: tuple[str, ...] = ()
    denied_uploads: str | None = None
    """The ending of the keys that may not be written."""
    requests: list[tuple[str, str, str | None]] = field(default_factory=list)
    """The method, path and range of each."""

    def client(self):
        import boto3

        return boto3.client("s3", endpoint_url=self.url)

    def wrap(self, moto):
        def application(environ, start_response):
            method = environ["REQUEST_METHOD"]
            self.requests.append((method, environ["PATH_INFO"], environ.get("HTTP_RANGE")))
            if self.cut_answers and method == "GET":
                self.cut_answers -= 1
                return [b"".join(moto(environ, start_response))[:1]]
            if self.lost_upload_answers and method == "PUT":
                self.lost_upload_answers -= 1
                list(moto(environ, lambda *_: None))
                start_response("503 Service Unavailable", [("Content-Length", str(len(_BUSY)))])
                return [_BUSY]
            is_denied = method == "PUT" and self.denied_uploads and environ["PATH_INFO"].endswith(self.denied_uploads)
            if not self.outages and method not in self.denied_methods and not is_denied:
                return moto(environ, start_response)
            status, body = ("503 Service Unavailable", _BUSY) if self.outages else ("403 Forbidden", _DENIED)
            self.outages = max(self.outages - 1, 0)
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(status, [("Content-Type", "application/xml"), ("Content-Length", str(len(body)))])
            return [b"" if method == "HEAD" else body]

        return application


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = S3Server()
    listener = make_server("127.0.0.1", 0, server.wrap(create_backend_app("s3")), threaded=True)
    server.url = f"http://127.0.0.1:{listener.server_port}"
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    yield server
    listener.shutdown()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """`s3://<name>` of a new, empty bucket. This process and the ranks that it starts can reach it."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    s3_server.outages, s3_server.denied_methods = 0, ()
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3_server.client().create_bucket(Bucket=name)
    s3_server.requests.clear()
    return f"s3://{name}"
