"""A real MONAI Label server on the loopback interface, started by `make monai-label` and sent 3D Slicer's requests."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from email import message_from_bytes
from http.client import HTTPConnection

import itk
import nibabel as nib
import numpy as np
import pytest
from bundle import ROOT, SHARED_DATA, read_result, run_bundle
from small_chest import compute_agreement

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SHARED_DATA.is_dir(), reason=f"the real scans are not in {SHARED_DATA}"),
    pytest.mark.skipif(os.name != "posix", reason="the make target needs a POSIX shell"),
]
MULTIPART_BOUNDARY = "airway-ct-test-boundary"
STARTUP_TIMEOUT_S = 3600  # the first start installs the server
TRAINING_TIMEOUT_S = 1800


class Client:
    """Sends the requests of 3D Slicer's MONAI Label extension."""

    def __init__(self, port, download_directory):
        self.port, self.download_directory = port, download_directory

    def send_request(self, method, path, body=None, headers=None):
        """Return the response's status, content type and body."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=900)
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.getheader("content-type"), response.read()

    def send_json(self, method, path, content=None):
        """Return the parsed body of the response, which must have status 200."""
        headers = {"content-type": "application/json"}
        status, _, body = self.send_request(method, path, content and json.dumps(content), headers)
        assert status == 200, body
        return json.loads(body)

    def send_form(self, method, path, params, label_path=None):
        """Send `params` and an optional label file as multipart form data."""
        parts = {'name="params"': json.dumps(params).encode()}
        if label_path:
            parts[f'name="label"; filename="{label_path.name}"'] = label_path.read_bytes()
        body = b"".join(
            f"--{MULTIPART_BOUNDARY}\r\nContent-Disposition: form-data; {name}\r\n\r\n".encode() + content + b"\r\n"
            for name, content in parts.items()
        )
        headers = {"content-type": f"multipart/form-data; boundary={MULTIPART_BOUNDARY}"}
        return self.send_request(method, path, body + f"--{MULTIPART_BOUNDARY}--\r\n".encode(), headers)

    def get_default_options(self, section):
        """Return the options that Slicer sends if its user changes none."""
        config = self.send_json("GET", "/info/")[section]["airway"]["config"]
        return {name: value[0] if isinstance(value, list) else value for name, value in config.items()}

    def request_inference(self, image_id, **options):
        params = self.get_default_options("models") | {"result_extension": ".nrrd", "result_dtype": "uint8"} | options
        return self.send_form("POST", f"/infer/airway?image={image_id}", params)

    def segment_image(self, image_id, **options):
        """Return the mask as an ITK image, and the record."""
        status, content_type, body = self.request_inference(image_id, **options)
        assert status == 200, body
        parts = message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body).get_payload()
        record, mask = (part.get_payload(decode=True) for part in parts)
        (mask_path := self.download_directory / "response.nrrd").write_bytes(mask)
        return itk.imread(mask_path), json.loads(record)


def convert_itk_image(image):
    """Return an ITK image's voxels and its affine to RAS."""
    axes = itk.array_from_matrix(image.GetDirection()) * np.array(image.GetSpacing())
    return itk.array_from_image(image).T, np.diag([-1, -1, 1, 1]) @ nib.affines.from_matvec(axes, image.GetOrigin())


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("monai_label")


@pytest.fixture(scope="module")
def studies_directory(work_directory, chest):
    (directory := work_directory / "my studies").mkdir()
    source_image = nib.load(SHARED_DATA / "ct" / "lidc-0001.nii.gz")
    scan = nib.Nifti1Image(np.asarray(source_image.dataobj).astype(np.int16), source_image.affine)
    nib.save(scan.as_reoriented([[2, -1], [0, 1], [1, -1]]), directory / "reoriented.nii")
    nib.save(scan.slicer[:, :, :30], directory / "bases.nii")
    nib.save(nib.Nifti1Image(chest.hu, chest.affine), directory / "simulated.nii")
    nib.save(nib.Nifti1Image(chest.hu + 1024, chest.affine), directory / "offset.nii")
    return directory


@pytest.fixture(scope="module")
def client(studies_directory, work_directory):
    """A client of one server, which all tests share. Only the last test changes its weights."""
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        client = Client(free_socket.getsockname()[1], work_directory)
    variables = [f"STUDIES={studies_directory}", f"PORT={client.port}", f"SERVER={work_directory / 'server'}"]
    server = subprocess.Popen(["make", "monai-label", *variables], cwd=ROOT, start_new_session=True)
    deadline = time.monotonic() + STARTUP_TIMEOUT_S
    try:
        while True:
            assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
            with suppress(ConnectionError):
                client.send_json("GET", "/info/")
                break
            time.sleep(1)
        yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="module")
def command_result(studies_directory, work_directory):
    """The case directory that the command writes for the real scan, with the shipped weights."""
    run_bundle("inference", dataset_dir=studies_directory / "reoriented.nii", output_dir=work_directory / "shipped")
    return work_directory / "shipped" / "reoriented"


@pytest.fixture
def list_changed_files(client, studies_directory, work_directory):
    """A function that returns the files added, modified or removed since the test began, except logs and indexes."""

    def read_modification_times():
        directories = (work_directory / "server", studies_directory, ROOT / "models")
        paths = (path for directory in directories for path in directory.rglob("*") if path.is_file())
        paths = (path for path in paths if path.suffix not in (".pyc", ".log", ".lock") and path.name[0] != ".")
        return {(path, path.stat().st_mtime_ns) for path in paths if path.name != "datastore_v2.json"}

    initial_times = read_modification_times()
    return lambda: {path for path, _ in read_modification_times() ^ initial_times}


def test_inference_matches_command_and_is_unaffected_by_other_requests(
    client, studies_directory, command_result, list_changed_files
):
    mask, record = client.segment_image("reoriented")
    assert mask.shape[::-1] == nib.load(studies_directory / "reoriented.nii").shape
    assert compute_agreement(command_result, *convert_itk_image(mask)) >= 0.98
    assert "thick_slices" in [caution["kind"] for caution in record["cautions"]]
    assert len(record["bridged_gaps"]) == len(read_result(command_result)[2]["bridged_gaps"]) > 0
    assert record["label_names"] == {"airway": 1}

    assert client.segment_image("simulated", threshold=0.9)[1]["case"] == "simulated"
    assert client.request_inference("bases")[0] != 200
    repeated_mask, repeated_record = client.segment_image("reoriented")
    assert np.array_equal(repeated_mask, mask)
    assert repeated_record | {"latencies": None} == record | {"latencies": None}
    assert not list_changed_files()


@pytest.mark.parametrize(
    ("image_id", "options", "expected_text"),
    [
        pytest.param("simulated", {"threshold": 0}, b"threshold", id="request"),
        pytest.param("offset", {}, b"hu_offset", id="preprocessing"),
        pytest.param("bases", {}, b"no trachea in view", id="inferer"),
    ],
)
def test_input_error_in_any_stage_returns_422_with_reason(client, list_changed_files, image_id, options, expected_text):
    status, _, body = client.request_inference(image_id, **options)
    assert status == 422 and expected_text in body
    assert not list_changed_files()


@pytest.mark.parametrize(
    "headers", [{"origin": "http://page.invalid"}, {"host": "page.invalid"}, {"sec-fetch-site": "cross-site"}], ids=str
)
def test_cross_origin_request_returns_403(client, list_changed_files, headers):
    assert client.send_request("GET", "/info/", headers=headers)[0] == 403
    assert not list_changed_files()


def test_training_on_submitted_label_replaces_served_weights(
    client, studies_directory, work_directory, command_result, list_changed_files
):
    label, _ = client.segment_image("reoriented")
    original_voxels, affine = convert_itk_image(label)
    bridge_mm = np.multiply(read_result(command_result)[2]["bridged_gaps"][0]["points"], (-1, -1, 1))
    for voxel in np.rint(nib.affines.apply_affine(np.linalg.inv(affine), bridge_mm)).astype(int):
        label.SetPixel(voxel.tolist(), 0)
    assert np.count_nonzero(label) < np.count_nonzero(original_voxels)
    itk.imwrite(label, label_path := work_directory / "corrected.nii.gz")
    label_info = {"label_info": [{"name": "airway", "idx": 1}]}
    assert client.send_form("PUT", "/datastore/label?image=reoriented", label_info, label_path)[0] == 200

    client.send_json("POST", "/train/airway", client.get_default_options("trainers") | {"max_epochs": 1})
    deadline = time.monotonic() + TRAINING_TIMEOUT_S
    while (task := client.send_json("GET", "/train/"))["status"] in ("SUBMITTED", "RUNNING"):
        assert time.monotonic() < deadline
        time.sleep(1)
    assert task["status"] == "DONE", task["details"]
    submitted_label = studies_directory / "labels" / "final" / "reoriented.nii.gz"
    served_weights = work_directory / "server" / "app" / "model" / "airway" / "models" / "model.pt"
    earlier_weights = served_weights.parent / "archive" / "1-replaced" / "model.pt"
    assert list_changed_files() == {
        served_weights,
        served_weights.with_name("split.json"),
        earlier_weights,
        submitted_label,
    }

    mask, affine = convert_itk_image(client.segment_image("reoriented")[0])
    paths = {"dataset_dir": studies_directory / "reoriented.nii", "output_dir": work_directory / "trained"}
    run_bundle("inference", **paths, weights=served_weights, outputs="mask")
    trained_agreement = compute_agreement(work_directory / "trained" / "reoriented", mask, affine)
    assert trained_agreement >= 0.98
    assert trained_agreement > compute_agreement(command_result, mask, affine) > 0.9
