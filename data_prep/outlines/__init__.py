"""Tumour outlines from the viewers that pathologists use, in OpenSlide level-0 pixels."""

from data_prep.outline_rules import OutlineRules
from data_prep.outlines.export import Region, write_outline
from data_prep.outlines.load import load_outline, read_outline
from data_prep.outlines.outline import Outline

__all__ = ["Outline", "OutlineRules", "Region", "load_outline", "read_outline", "write_outline"]
