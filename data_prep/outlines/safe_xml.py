"""XML without entities, and within the limits."""

import io
from xml.etree import ElementTree

import defusedxml.ElementTree

from data_prep.errors import InputError
from data_prep.outlines import limits

_VERTEX_TAGS = (b"<Coordinate ", b"<Vertex ", b"<V ", b"<point>")


def parse_xml(content: bytes) -> ElementTree.Element:
    limits.check_vertices(sum(map(content.count, _VERTEX_TAGS)))
    limits.check_limit(content.count(b"<"), limits.MAX_XML_TAGS, "XML tags", "Simplify the shapes.")
    content = content.lstrip()
    try:
        # Entities are declared before the root, so the slow, guarded parser need go no further.
        next(defusedxml.ElementTree.iterparse(io.BytesIO(content), events=("start",)))
        parser: ElementTree.XMLParser = ElementTree.XMLParser()
        parser.feed(content)
        root = parser.close()
    except defusedxml.DefusedXmlException as error:
        raise InputError("declares XML entities, which no viewer does. Export it again.") from error
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(
            f"is not valid XML ({error}). Export it again, or save it as UTF-8 if it has accents."
        ) from error
    level, depth = [root], 0
    while level:
        depth += 1
        limits.check_nesting(depth)
        level = [child for element in level for child in element]
    return root
