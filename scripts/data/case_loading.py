"""Reading cases for training and evaluation, and reporting all invalid cases together."""

from collections.abc import Callable, Sequence

from monai.data import MetaTensor
from tqdm import tqdm

from ..errors import InputError, get_expected_error_message
from ..io.oriented_scan import OrientedScan, load_scan, orient_scan
from ..utils.distributed import all_gather_list, shard_by_rank
from .datalists import Case


def load_case(preprocessing: Callable, case: Case) -> tuple[MetaTensor, OrientedScan]:
    """Return the preprocessed image of `case`, and its scan as it was read."""
    data = preprocessing(dict(case))
    return data["image"], data["scan"] if "scan" in data else orient_scan(load_scan(case["image"], 0))


def run_case_tasks(tasks: Sequence[Callable[[], None]], description: str) -> None:
    """Run one task per case, sharded across the ranks, with a progress bar titled `description`.

    Raises:
        InputError: on all ranks after all tasks, if any raised an expected error.
    """
    messages = []
    for task in tqdm(shard_by_rank(tasks), description, leave=False, mininterval=1):
        try:
            task()
        except Exception as error:
            if (message := get_expected_error_message(error)) is None:
                raise
            messages.append(message)
    raise_case_errors(messages, len(tasks))


def raise_case_errors(messages: Sequence[str], case_count: int) -> None:
    """Gather the error `messages` of all ranks, and raise an `InputError` that lists them if there are any."""
    if messages := all_gather_list(messages):
        raise InputError("\n".join([f"{len(messages)} of {case_count} cases cannot be used:", *messages]))
