"""Pair two lists of cases by name, never by sort position."""

from collections import Counter
from collections.abc import Iterable

from ..errors import InputError

NNUNET_CHANNEL = "_0000"
IMAGE_LABEL_DIRECTORIES = [("imagesTr", "labelsTr"), ("images", "labels"), ("img", "gt")]  # AIIB23 uses img and gt


def pair_names(first: Iterable[str], second: Iterable[str]) -> tuple[dict[str, str], list[str], list[str]]:
    """Pair equal names, then names that differ only by nnU-Net's channel suffix `_0000` on either side.

    Returns:
        The mapping from names in `first` to names in `second`, the unpaired names of `first`, and the unpaired names
        of `second`, each in input order.

    Raises:
        InputError: A name occurs twice in one list, or has two possible matches.
    """
    first, second = list(first), list(second)
    for names in first, second:
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"{', '.join(duplicates)}: ambiguous, more than one case has this name")
    pairs = {name: name for name in set(first) & set(second)}
    unpaired_first, unpaired_second = set(first) - set(pairs), set(second) - set(pairs)
    for name in sorted(unpaired_second):
        _find_suffix_match(name, unpaired_first)  # raises if the match is ambiguous in this direction
    pairs |= {name: match for name in sorted(unpaired_first) if (match := _find_suffix_match(name, unpaired_second))}
    paired_second = set(pairs.values())
    return (
        {name: pairs[name] for name in first if name in pairs},
        [name for name in first if name not in pairs],
        [name for name in second if name not in paired_second],
    )


def _find_suffix_match(name: str, candidates: set[str]) -> str | None:
    matches = sorted(candidates & {name.removesuffix(NNUNET_CHANNEL), name + NNUNET_CHANNEL})
    if len(matches) > 1:
        raise InputError(f"{name}: ambiguous, it could pair with {' or '.join(matches)}")
    return matches[0] if matches else None
