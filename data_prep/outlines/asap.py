"""ASAP's XML, as in the CAMELYON challenges."""

from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

import numpy as np

from data_prep.errors import InputError
from data_prep.outlines import limits
from data_prep.outlines.shapes import Label, Shape, box_ring, make_shapes, points_from_text

_WITH_AREA = ("polygon", "spline", "rectangle")
_WITHOUT_AREA = ("dot", "pointset", "measurement")


def read_asap(root: Element) -> Iterator[Shape]:
    parents = {group.get("Name", "").strip(): _group(group) for group in root.iter("Group")}
    for annotation in root.iter("Annotation"):
        kind = annotation.get("Type", "").strip().lower()
        if kind in _WITHOUT_AREA:
            continue
        points = _ordered_points(annotation)
        if kind not in _WITH_AREA and len(points) > 2:
            raise InputError(f"has a shape of the unknown type {kind!r}. Draw it as a polygon.")
        if kind == "rectangle" and len(points) == 2:
            points = box_ring(points)
        label = Label(_ancestry(_group(annotation), parents), annotation.get("Name", ""))
        yield from make_shapes(label, points)


def _group(element: Element) -> str:
    name = element.get("PartOfGroup", "").strip()
    return "" if name.lower() == "none" else name


def _ancestry(group: str, parents: Mapping[str, str]) -> tuple[str, ...]:
    groups: list[str] = []
    while group and group not in groups:
        groups.append(group)
        limits.check_nesting(len(groups))
        group = parents.get(group, "")
    return tuple(groups)


def _ordered_points(annotation: Element) -> np.ndarray:
    coordinates = list(annotation.iter("Coordinate"))
    if any("Order" in coordinate.attrib for coordinate in coordinates):
        try:
            coordinates.sort(key=lambda coordinate: int(coordinate.get("Order", "")))
        except ValueError as error:
            raise InputError("has an `Order` that is no whole number. Export it again.") from error
    return points_from_text((point.get("X"), point.get("Y")) for point in coordinates)
