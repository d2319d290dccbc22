"""File extensions by format, and classification of files by name."""

from pathlib import Path

NIFTI = (".nii.gz", ".nii")
NRRD = (".nrrd", ".nhdr")
METAIMAGE = (".mha", ".mhd")
VOLUME = NIFTI + NRRD + METAIMAGE
SEGMENTATION = (".seg.nrrd", ".seg.nhdr")  # 3D Slicer
DICOM = (".dcm", ".dicom", ".ima")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
PAIR_HEADER = (".hdr", ".hdr.gz")  # the header of an Analyze or NIfTI pair, whose voxels are in an `.img` file
UNSUPPORTED = (
    *PAIR_HEADER,
    *(".mgz", ".mgh", ".mnc", ".mnc.gz", ".gipl", ".gipl.gz", ".vti", ".mif"),
    *(base + suffix for base in (".nii", ".nrrd", ".mha") for suffix in COMPRESSED if base + suffix not in VOLUME),
)
ZIP = (".zip",)
ARCHIVE = (*ZIP, ".7z", ".rar", ".tar", ".tgz", ".iso", *COMPRESSED)


def has_extension(path: Path, extensions: tuple[str, ...]) -> bool:
    """Return whether the file name ends with one of the lowercase `extensions`, ignoring case."""
    return path.name.lower().endswith(extensions)


def is_scan_file(path: Path) -> bool:
    """Return whether `path` names a volume file, in a supported or an unsupported format."""
    if has_extension(path, PAIR_HEADER):  # unrelated programs also use this extension
        stem = path.name[: path.name.lower().rindex(".hdr")]
        return any(path.with_name(stem + extension).exists() for extension in (".img", ".IMG", ".img.gz"))
    return has_extension(path, VOLUME + UNSUPPORTED)


def is_zip_source(source: object) -> bool:
    """Return whether the source of a scan is the path of a zip archive."""
    return isinstance(source, str | Path) and has_extension(Path(source), ZIP) and not Path(source).is_dir()


def is_archive(path: Path) -> bool:
    """Return whether `path` names an archive or compressed file, other than the data file of a detached header."""
    return has_extension(path, ARCHIVE) and not has_extension(path, (".raw.gz", ".img.gz"))


def strip_extension(name: str) -> str:
    """Remove a volume, DICOM or zip extension. Other dots, as in `1.10` or a UID, are part of the name."""
    for extension in SEGMENTATION + VOLUME + DICOM + ZIP:
        if name.lower().endswith(extension) and len(name) > len(extension):
            stem = name[: -len(extension)]
            # 3D Slicer saves a segmentation that it loaded from `a.nii.gz` as `a.nii.gz.seg.nrrd` or `a.nii.seg.nrrd`.
            return strip_extension(stem) if extension in SEGMENTATION + ZIP else stem
    return name
