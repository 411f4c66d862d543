"""A real S3 server on this machine, behind a proxy that counts requests, drops connections and fails on demand."""

import contextlib
import http.client
import http.server
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import ClassVar
from unittest import mock

import fsspec

SERVER = Path(sys.prefix, "s3-server/bin/moto_server")
VARIABLES = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_MAX_ATTEMPTS": "1",  # or the client would hide a failure from the code under test
}


class Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1
    upstream, sent, drops = 0, 0, 0
    requests: ClassVar[list] = []
    fails = None
    """From a request's method and path, whether to answer 503."""

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        Proxy.requests.append((self.command, self.path, "Range" in self.headers))
        if Proxy.fails and Proxy.fails(self.command, self.path):
            self.send_response_only(503)
            self.send_header("Content-Length", "0")
            return self.end_headers()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream)) as connection:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            content = response.read()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            self.send_header(name, value)
        self.end_headers()
        if "Range" in self.headers:
            Proxy.sent += len(content)
            if Proxy.drops > 0:
                Proxy.drops -= 1
                content, self.close_connection = content[: len(content) // 2], True
        self.wfile.write(content)

    def handle_expect_100(self):
        super().handle_expect_100()
        self.wfile.flush()
        return True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class ProxyServer(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def running():
    """Yields the server's own address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = Proxy.upstream = probe.getsockname()[1]
    command = [SERVER, "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@contextlib.contextmanager
def proxied():
    """Yields the address of a proxy for the server that is running."""
    with ProxyServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


@contextlib.contextmanager
def bucket(address):
    """Points s3:// at that address, and yields its file system with an empty bucket named data."""
    with mock.patch.dict(os.environ, VARIABLES), mock.patch.dict(fsspec.config.conf, s3={"endpoint_url": address}):
        system = fsspec.filesystem("s3")
        system.mkdir("data")
        Proxy.sent, Proxy.drops, Proxy.requests = 0, 0, []
        try:
            yield system
        finally:
            Proxy.fails = None
            system.invalidate_cache()
            system.rm("data", recursive=True)
