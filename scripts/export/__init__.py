"""Output formats: label maps, meshes, Slicer markups, DICOM-SEG, images, score tables and the HTML report."""
