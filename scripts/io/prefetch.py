"""Read a command's scan in a background thread, while the process imports its modules and loads the weights."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from . import formats
from .scan import Scan, read_scan

MAX_FILE_BYTES = 2**28  # a larger file would delay the exit of a command that turns out not to need it
_pending_reads: dict[tuple, Future[Scan]] = {}  # started before any component exists


def start_prefetch(source: object, hu_offset: float) -> None:
    """Start reading `source` if it is the path of a NIfTI file. The DICOM reader is not thread-safe."""
    _pending_reads.clear()
    if key := _identify_read(source, hu_offset):
        executor = ThreadPoolExecutor(1)
        _pending_reads[key] = executor.submit(read_scan, str(source), hu_offset=hu_offset)
        executor.shutdown(wait=False)


def pop_prefetched_scan(source: object, hu_offset: float) -> Scan | None:
    """Wait for the prefetched scan, and return it once if it is the unchanged file `source` with this `hu_offset`.

    A failed read gives None, so that the caller reads the scan again and reports the error.
    """
    future = _pending_reads.pop(_identify_read(source, hu_offset), None)
    _pending_reads.clear()
    return None if future is None or future.exception() else future.result()


def _identify_read(source: object, hu_offset: float) -> tuple:
    """Return a key that changes with the file's content, or () if `source` is not to be prefetched."""
    path = Path(str(source))
    if not (isinstance(source, str) and formats.has_extension(path, formats.NIFTI) and path.is_file()):
        return ()
    stat = path.stat()
    key = path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, repr(hu_offset)
    return key if stat.st_size <= MAX_FILE_BYTES else ()
