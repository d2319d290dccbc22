"""Support for MONAI Deploy's bundle operator, which passes in a volume and takes back only an array and metadata."""

import logging
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from monai.transforms import Transform

from ..errors import InputError
from ..io.meta_tensor import DEPLOY_AFFINE_KEY, is_deploy_image
from ..io.scan import Scan

logger = logging.getLogger("airway")


def get_deploy_metadata(source: Any, scan: Scan) -> dict[str, Any]:
    """Return the series' metadata, which the operators after inference need, or nothing for another kind of `source`.

    Raises:
        InputError: if `scan` was resampled. The operators would place its mask on the slices of `source`.
    """
    if not is_deploy_image(source):
        return {}
    if scan.hu.shape != source.shape[-3:] or not np.allclose(scan.affine, source.meta[DEPLOY_AFFINE_KEY], atol=0.01):
        raise InputError(
            "the slices are tilted, so the mask would be resampled, but MONAI Deploy needs it on their pixel grid"
        )
    return {name: value for name, value in source.meta.items() if name != "affine"}


class ReportToDeployd(Transform):
    """Under MONAI Deploy, logs the cautions, and completes the metadata that the operator emits with the mask.

    The operator emits the metadata of "image". Its "airway" becomes the record, and its affine the mask's.
    """

    def __call__(self, data: Mapping[Hashable, Any]) -> Mapping[Hashable, Any]:
        """Return `data`. With any other host, it is unchanged."""
        if is_deploy_image(data.get("image")):
            record = data["findings"].to_record(data["case"], data["notes"])
            for caution in record["cautions"]:
                logger.warning("Caution (%s): %s", caution["kind"], caution["message"])
            data["image"].meta.update(airway=record, affine=data["pred"].affine)
        return data
