"""A small server for `dist_run --service`. It answers every request with its host's name."""

import os
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(socket.gethostname().encode())


ThreadingHTTPServer(("0.0.0.0", int(os.environ["SERVICE_PORT"])), Handler).serve_forever()
