"""The viewer's HTTP interface. Every URL starts with the token, which is removed before Flask sees the request."""

import secrets
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment
from wsgiref.util import shift_path_info

from flask import Flask, Response, jsonify, request, send_from_directory

from ..constants import REPORT_FILE
from ..errors import InputError, MissingDependencyError
from ..export.report.page import ASSET_DIRECTORY
from .cases import CaseStore, ConflictError, OpenCase
from .drafts import MalformedRequestError, parse_draft
from .editor import CaseEditor

WEB_DIRECTORY = Path(__file__).parent / "web"
LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
ERROR_STATUSES: dict[type, int] = {MalformedRequestError: 400, ConflictError: 409}
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}
BASE_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; img-src data:"
PAGE_POLICY = f"{BASE_POLICY}; script-src 'self'; style-src 'self'; connect-src 'self'"
# The report has its own policy for its inline code. The sandbox gives it another origin than the viewer's.
REPORT_POLICY = (
    f"{BASE_POLICY}; script-src 'unsafe-inline'; style-src 'unsafe-inline'; sandbox allow-scripts allow-modals"
)


def create_application(store: CaseStore, editor: CaseEditor, token: str) -> WSGIApplication:
    """Return the WSGI application. It refuses a request without `token`, from another origin or for another host."""
    flask = _create_routes(store, editor)

    def handle_request(environment: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        host, given_token = environment.get("HTTP_HOST", ""), shift_path_info(environment) or ""
        is_same_origin = environment.get("HTTP_ORIGIN", f"http://{host}") == f"http://{host}"
        has_token = secrets.compare_digest(given_token.encode(), token.encode())
        if has_token and is_same_origin and host.partition(":")[0] in LOOPBACK_HOSTS:
            return flask(environment, start_response)
        response = Response("Open the address that airway-ct view printed.", 403, SECURITY_HEADERS, "text/plain")
        return response(environment, start_response)

    return handle_request


def _create_routes(store: CaseStore, editor: CaseEditor) -> Flask:
    flask, lock = Flask(__name__, static_folder=None), threading.Lock()  # one case is read or planned at a time

    def open_draft(case_id: str) -> tuple[OpenCase, dict[str, Any]]:
        draft, case = parse_draft(request.get_data()), store.open_case(case_id)
        if draft["revision"] != case.revision:
            raise ConflictError(f"{case.directory.path}: has changed since it was opened")
        return case, draft

    @flask.get("/")
    @flask.get("/web/<name>")
    def send_asset(name: str = "viewer.html") -> Response:
        return send_from_directory(WEB_DIRECTORY, name)

    @flask.get("/report/<any(web, vendor):directory>/<name>")
    def send_report_asset(directory: str, name: str) -> Response:
        return send_from_directory(ASSET_DIRECTORY / directory, name)

    @flask.get("/cases")
    def list_cases() -> Response:
        return jsonify(list(store.find_cases().items()))

    @flask.get("/cases/<case_id>")
    def describe_case(case_id: str) -> Response:
        with lock:
            return jsonify(editor.describe_case(store.open_case(case_id)))

    @flask.get("/cases/<case_id>/scans/<scan_id>")
    def send_scan(case_id: str, scan_id: str) -> Response:
        """Stream the Hounsfield units as little-endian int16, with the first axis varying fastest."""
        with lock:
            case = store.open_case(case_id)
        if scan_id != case.scan_id:
            raise ConflictError(f"{case.directory.path}: has changed since it was opened")
        chunks = (hu_slice.astype("<i2").tobytes() for hu_slice in case.scan.hu.T)
        return Response(chunks, mimetype="application/octet-stream")

    @flask.post("/cases/<case_id>/branches")
    def list_branches(case_id: str) -> Response:
        with lock:
            case, draft = open_draft(case_id)
            return jsonify(editor.list_branches(case, draft["labels"]))

    @flask.post("/cases/<case_id>/plan")
    def plan_draft(case_id: str) -> Response:
        with lock:
            return jsonify(editor.plan_draft(*open_draft(case_id)))

    @flask.post("/cases/<case_id>/save")
    def save_draft(case_id: str) -> Response:
        with lock:
            editor.save_draft(*open_draft(case_id))
            return jsonify(editor.describe_case(store.open_case(case_id)))

    @flask.get("/cases/<case_id>/report")
    def send_report(case_id: str) -> Response:
        report = (store.get_path(case_id) / REPORT_FILE).read_bytes()
        return Response(report, headers={"Content-Security-Policy": REPORT_POLICY}, mimetype="text/html")

    @flask.errorhandler(InputError)
    @flask.errorhandler(MissingDependencyError)
    @flask.errorhandler(OSError)
    def send_error(error: Exception) -> Response:
        status = ERROR_STATUSES.get(type(error), 422)
        return Response(str(error).encode(errors="backslashreplace"), status, mimetype="text/plain")

    @flask.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        response.headers.setdefault("Content-Security-Policy", PAGE_POLICY)
        return response

    return flask
