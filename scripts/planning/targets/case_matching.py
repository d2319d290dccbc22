"""Matching of the case names in target files to the cases of a run.

The rules are strict because one patient's target on another patient's scan gives a plausible but wrong route.
"""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches

from ...errors import InputError
from ...io import formats
from ...io.case_names import fold_name


def match_cases(names: Collection[str], cases: Sequence[str], source: str) -> dict[str, str]:
    """Map each of `names` to its case in `cases`. `source` is the prefix of error messages.

    A run with a single case may leave names unmatched: they belong to the rest of its cohort.

    Raises:
        InputError: if a name is a near match of a case, if a name is unmatched in a run with several cases, or if no
            name matches.
    """
    cases_by_key = {fold_name(case): case for case in cases}
    matches = {}
    for name in names:
        key = fold_name(name).replace("\\", "/")
        if case := cases_by_key.get(key) or cases_by_key.get(formats.strip_extension(key)):
            matches[name] = case
    unmatched_names = [name for name in names if name not in matches]
    # The case name of a scan that is given alone lacks its parent directories.
    for name in unmatched_names if matches else ():
        if case := next((case for case in cases[:1] if fold_name(name).endswith(f"/{fold_name(case)}")), None):
            raise InputError(
                f"{source}: case {name[:80]!r} may refer to the scan {case!r}; give the scan's parent directory instead"
            )
    cases_by_tokens = {_tokenize_name(case): case for case in cases}
    for name in unmatched_names:
        if case := cases_by_tokens.get(_tokenize_name(name)):
            raise InputError(f"{source}: case {name[:80]!r} is not in this run; did you mean {case!r}?")
    if unmatched_names and len(cases) > 1:
        count_text = f" (nor are {len(unmatched_names) - 1} more)" if len(unmatched_names) > 1 else ""
        hint = "".join(f"; did you mean {case!r}?" for case in get_close_matches(unmatched_names[0], cases, 1))
        raise InputError(f"{source}: case {unmatched_names[0][:80]!r} is not in this run{count_text}{hint}")
    if unmatched_names and cases and not matches:
        closest_names = get_close_matches(cases[0], unmatched_names[:1000], 3, 0)
        raise InputError(
            f"{source}: has no target for the case {cases[0]!r}, "
            f"only for others such as {str(closest_names)[1:-1][:200]}"
        )
    return matches


def resembles_case_names(values: Collection[str], cases: Sequence[str]) -> bool:
    """Return whether a table column's `values` resemble the case names of a cohort.

    True if `values` mixes a case name with other values, or if a value differs from a case name only in its numbers.
    """
    value_tokens = {_tokenize_name(formats.strip_extension(value)) for value in values if value}
    case_tokens = set(map(_tokenize_name, cases))
    other_tokens = value_tokens - case_tokens
    case_patterns = set(map(_remove_numbers, case_tokens)) - {()}
    has_similar_name = any(_remove_numbers(tokens) in case_patterns for tokens in other_tokens)
    return has_similar_name or bool(value_tokens & case_tokens and other_tokens)


def _tokenize_name(name: str) -> tuple[str, ...]:
    """Split `name` into words and numbers. Drops leading zeros and punctuation, which spreadsheets may alter."""
    return tuple(token.lstrip("0") for token in re.findall(r"\d+|[^\W\d_]+", fold_name(name)))


def _remove_numbers(tokens: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(token for token in tokens if not token.isdigit())
