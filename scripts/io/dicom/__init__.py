"""DICOM input: headers, series selection, pixel decoding and slice stacking."""
