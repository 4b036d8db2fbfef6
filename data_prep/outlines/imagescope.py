"""Aperio ImageScope's XML."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from data_prep.errors import InputError
from data_prep.outlines import limits
from data_prep.outlines.overlay import cut_out
from data_prep.outlines.shapes import (
    Label,
    Shape,
    box_ring,
    ellipse_ring,
    make_shapes,
    points_from_text,
    polygons_of,
)
from data_prep.outlines.strokes import Stroke, join_strokes

FREEHAND, RECTANGLE, ELLIPSE, ARROW, RULER = "01234"


def read_imagescope(root: Element) -> Iterator[Shape]:
    for position, layer in enumerate(root.iter("Annotation"), start=1):
        name = layer.get("Name", "").strip()
        layer_id = layer.get("Id", "").strip() or str(position)
        label = Label((name,) if name else (), layer=layer_id, name_is_class=True)
        regions = list(layer.iter("Region"))
        limits.check_shapes(len(regions))
        positive = _shapes([region for region in regions if not _is_negative(region)], label)
        negative = _shapes([region for region in regions if _is_negative(region)], label)
        kept = cut_out([shape.polygon for shape in positive], [shape.polygon for shape in negative])
        for shape, rest in zip(positive, kept, strict=True):
            parts = [rest] if rest is shape.polygon else polygons_of(rest)
            yield from (Shape(part, shape.label) for part in parts)


def _is_negative(region: Element) -> bool:
    return region.get("NegativeROA", "").strip().lower() in ("1", "true")


def _name(region: Element) -> str:
    values = (attribute.get("Value", "") for attribute in region.iter("Attribute"))
    return region.get("Text", "").strip() or next(filter(None, map(str.strip, values)), "")


def _shapes(regions: list[Element], label: Label) -> list[Shape]:
    closed, freehand = [], []
    for region in regions:
        kind = region.get("Type", FREEHAND).strip()
        if kind in (ARROW, RULER):
            continue
        vertices = [vertex for vertex in region.iter() if vertex.tag in ("Vertex", "V")]
        points = points_from_text((vertex.get("X"), vertex.get("Y")) for vertex in vertices)
        if kind == FREEHAND:
            freehand.append(Stroke(points, _name(region)))
        elif kind in (RECTANGLE, ELLIPSE) and len(points) > 1:
            # Real files have "rectangles" of thousands of vertices; those are taken as drawn.
            if kind == ELLIPSE and len(points) <= 4:
                points = ellipse_ring(points)
            elif len(points) == 2:
                points = box_ring(points)
            closed.append(Stroke(points, _name(region)))
        elif len(points) > 2:
            raise InputError(f"has a region of the unknown type {kind!r}. Draw it with the pen.")
    return [
        shape
        for points, name in (*closed, *join_strokes(freehand))
        for shape in make_shapes(label._replace(name=name), points)
    ]
