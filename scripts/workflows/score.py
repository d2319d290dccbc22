"""The scoring command."""

import logging
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..export.score_table import (
    SCORES_FILE,
    clear_scores,
    format_score_row,
    format_score_summary,
    score_case,
    write_scores,
)
from ..io.masks import read_mask
from ..results.mask_discovery import MaskSource, pair_mask_sources
from ..results.summary import REFUSED

logger = logging.getLogger("airway")


class ScoreWorkflow:
    """Scores the masks under `prediction` against the masks under `reference`, and writes tables to `output_dir`."""

    def __init__(self, prediction: str | None, reference: str | None, output_dir: str) -> None:
        self.prediction = _require_path("prediction", prediction)
        self.reference = _require_path("reference", reference)
        self.output_dir = _require_path("output_dir", output_dir)

    def run(self) -> None:
        """Write the tables only if every case can be scored, so that no mean omits a case; else raise `SystemExit`."""
        pairs, unpaired_names = pair_mask_sources(self.prediction, self.reference)
        clear_scores(self.output_dir)
        if unpaired_names:
            logger.info("Not scored, because there is no reference: %s", ", ".join(unpaired_names))
        rows, errors = [], []
        for number, (prediction, reference) in enumerate(pairs, 1):
            logger.info("[%d/%d] %s", number, len(pairs), reference.case)
            try:
                rows.append(self._score_pair(prediction, reference))
                logger.info("  %s", format_score_row(rows[-1]))
            except InputError as error:  # continue, so that one run reports every invalid file
                errors.append(f"error: {error}")
        if errors:
            raise SystemExit("\n".join(errors))
        summary = write_scores(rows, self.output_dir)
        logger.info("%s\n%s", format_score_summary(summary), self.output_dir / SCORES_FILE)

    def _score_pair(self, prediction: MaskSource, reference: MaskSource) -> dict[str, Any]:
        mask = None if prediction.status == REFUSED else read_mask(prediction.path)
        return score_case(reference.case, mask, read_mask(reference.path), self.output_dir, prediction.cause)


def _require_path(option: str, value: object) -> Path:
    if value is None or not str(value):
        raise InputError(f"{option}: is needed; give --{option} PATH")
    return Path(str(value))
