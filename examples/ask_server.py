"""A rank for `dist_run --service`. It sends one request to the server."""

import os
from http.client import HTTPConnection

connection = HTTPConnection(os.environ["SERVICE_ADDR"], int(os.environ["SERVICE_PORT"]))
connection.request("GET", "/")
print(f"rank {os.environ['RANK']} was served by {connection.getresponse().read().decode()}")
