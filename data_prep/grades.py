"""Grades as people write them. Grade 0 is benign."""

import re

ROMAN = {"i": 1, "ii": 2, "iii": 3, "iv": 4, "v": 5}
_GRADE = re.compile(r"(?:(?:grade|gr\.?|g)[\s_:]*)?(?:0?([0-9])(?:[.,]0+)?|(i{1,3}|iv|v))")


def parse_grade(text: str) -> int | None:
    """The grade in `2`, `2.0`, `G2`, `II` or `grade 2`; None for anything else."""
    match = _GRADE.fullmatch(text.strip().lower())
    if match is None:
        return None
    return int(match[1]) if match[1] else ROMAN[match[2]]
