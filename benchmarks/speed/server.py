"""Starts a MONAI Label server on the loopback interface and measures its inference requests."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from .inputs import Inputs
from .processes import ROOT, get_peak_gb
from .rows import Row

SERVER_PYTHON = ROOT / "monai_label" / ".venv" / "bin" / "python"
FORM_CONTENT_TYPE = "application/x-www-form-urlencoded"
HOST, TIMEOUT_SECONDS = "127.0.0.1", 180
SLICER_PARAMETERS = {"result_extension": ".nrrd", "result_dtype": "uint8"}  # as 3D Slicer sends them


def measure_server(inputs: Inputs) -> Iterator[Row]:
    """Measure the server's startup and three requests. The last row has the peak memory over all of them."""
    if not SERVER_PYTHON.exists():
        raise RuntimeError(f"{SERVER_PYTHON} is missing; `make speed` installs it")
    server_directory, studies_directory = inputs.create_directory(), inputs.scans["small"].parent
    with socket.create_server((HOST, 0)) as listener:  # port 0 selects an unused port
        port = listener.getsockname()[1]
    command = [str(SERVER_PYTHON), str(ROOT / "monai_label" / "serve.py"), str(studies_directory)]
    command += ["--port", str(port), "--server-directory", str(server_directory)]
    start_time, log_path = time.perf_counter(), server_directory / "console.log"
    with log_path.open("wb") as log_file, subprocess.Popen(command, stdout=log_file, stderr=log_file) as server:
        try:
            _wait_until_ready(server, port, log_path)
            yield Row("MONAI Label: server startup", time.perf_counter() - start_time)
            yield Row("MONAI Label: first request, small", _time_inference(port, "small"))
            yield Row("MONAI Label: request, small", _time_inference(port, "small"))
            seconds = _time_inference(port, "large")
        finally:
            server.kill()
        yield Row("MONAI Label: request, large", seconds, get_peak_gb(os.wait4(server.pid, 0)[2]))


def _wait_until_ready(server: subprocess.Popen, port: int, log_path: Path) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError):
            time_request(f"http://{HOST}:{port}/info/")
            return
        time.sleep(0.2)
    raise RuntimeError(f"the server did not start:\n{log_path.read_text(errors='replace')[-2000:]}")


def _time_inference(port: int, image_id: str) -> float:
    form = urlencode({"params": json.dumps(SLICER_PARAMETERS)})
    return time_request(f"http://{HOST}:{port}/infer/airway?image={image_id}", form)[0]


def time_request(url: str, body: str | None = None, content_type: str = FORM_CONTENT_TYPE) -> tuple[float, bytes]:
    """Send a GET request, or a POST request with `body`. Returns the seconds until the response's end, and its body."""
    address, start_time = urlsplit(url).netloc, time.perf_counter()
    with closing(HTTPConnection(address, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("POST" if body else "GET", url.partition(address)[2], body, {"content-type": content_type})
        response = connection.getresponse()
        content = response.read()
    if response.status != 200:
        raise RuntimeError(f"{url} returned status {response.status}: {content[:500]!r}")
    return time.perf_counter() - start_time, content
