"""A MONAI Deploy application that segments a DICOM series with the bundle, and writes a DICOM-SEG.

It also saves the emitted image. Options: `-i SERIES -o OUT`, and either `-m model.ts` or `--bundle DIRECTORY`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from monai.deploy import operators
from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Image, IOType, Operator
from monai.deploy.operators.dicom_seg_writer_operator import SegmentDescription
from pydicom.sr.codedict import codes

parser = argparse.ArgumentParser()
parser.add_argument("--bundle")
parser.add_argument("--lps", action="store_true", help="make the series operator state its space as LPS")
options, sdk_arguments = parser.parse_known_args()
context = Application.init_app_context([__file__, *sdk_arguments])
output_directory = Path(context.output_path)


class SaveImageOperator(Operator):
    def setup(self, spec):
        spec.input("image")

    def compute(self, op_input, op_output, context):
        image = op_input.receive("image")
        metadata = image.metadata()
        output_directory.mkdir(exist_ok=True)
        np.savez(output_directory / "mask.npz", mask=image.asnumpy().T, affine=np.asarray(metadata["affine"]))
        (output_directory / "metadata.json").write_text(json.dumps(metadata, default=str))


class AirwayApplication(Application):
    def compose(self):
        loader = operators.DICOMDataLoaderOperator(self, CountCondition(self, 1), input_folder=Path(context.input_path))
        selector = operators.DICOMSeriesSelectorOperator(self)
        converter = operators.DICOMSeriesToVolumeOperator(self, affine_lps_to_ras=not options.lps)
        segmenter = operators.MonaiBundleInferenceOperator(
            self,
            app_context=context,
            bundle_path=options.bundle,
            input_mapping=[operators.IOMapping("image", Image, IOType.IN_MEMORY)],
            output_mapping=[operators.IOMapping("pred", Image, IOType.IN_MEMORY)],
        )
        segment = SegmentDescription(
            "Airway", codes.SCT.AnatomicalStructure, codes.SCT.TracheaAndBronchus, "airway-ct", "test"
        )
        seg_writer = operators.DICOMSegmentationWriterOperator(
            self, segment_descriptions=[segment], output_folder=output_directory
        )
        series_ports = {("study_selected_series_list", "study_selected_series_list")}
        self.add_flow(loader, selector, {("dicom_study_list", "dicom_study_list")})
        self.add_flow(selector, converter, series_ports)
        self.add_flow(selector, seg_writer, series_ports)
        self.add_flow(converter, segmenter, {("image", "image")})
        self.add_flow(segmenter, seg_writer, {("pred", "seg_image")})
        self.add_flow(segmenter, SaveImageOperator(self), {("pred", "image")})


AirwayApplication().run()
