"""Mask images: PNG or TIFF at any downsample of the slide, where non-zero is tumour."""

import math
from pathlib import Path

import numpy as np
import shapely
import tifffile
from PIL import Image, PngImagePlugin

from data_prep.errors import InputError
from data_prep.outlines import limits
from data_prep.outlines.frame import SlideFrame
from data_prep.outlines.tracing import trace

PNG_SIGNATURE = b"\x89PNG"
SIGNATURES = (PNG_SIGNATURE, b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A larger mask is sampled. Even on the largest slides, that is finer than a tenth of a tile.
TRACED_PIXELS = 100_000_000
_ASPECT_TOLERANCE = 0.005
_MAX_COLOURS = 1000
_SMALLER = "Save it at a coarser downsample, or as a tiled TIFF."


def read_mask(path: Path, is_png: bool, slide: SlideFrame | None) -> shapely.Geometry:
    if slide is None:
        raise InputError("a mask image can only be placed on its slide. Pass the slide too.")
    try:
        pixels, size, step = _read_png(path, slide) if is_png else _read_tiff(path, slide)
    except InputError:
        raise
    except Exception as error:  # image decoders raise nearly every kind of error
        raise InputError(f"is not a readable mask image ({error}). Save it again.") from error
    scale = np.array(slide.dimensions) / size
    traced = trace(_is_tumour(pixels))
    return shapely.transform(traced, lambda xy: np.minimum(xy * step, size) * scale)


def _check_aspect(size: tuple[int, int], slide: SlideFrame) -> None:
    (width, height), (slide_width, slide_height) = size, slide.dimensions
    # Each side may have been rounded to a whole pixel, up or down.
    allowed = 1 / slide_width + 1 / slide_height + _ASPECT_TOLERANCE * width / slide_width
    if abs(width / slide_width - height / slide_height) > allowed:
        raise InputError(
            f"is a mask of {width} × {height} pixels, whose aspect ratio differs from that of its "
            f"slide, {slide_width} × {slide_height}. Give a mask of the whole of this slide."
        )


def _step(size: tuple[int, int]) -> int:
    return math.ceil(math.sqrt(math.prod(size) / TRACED_PIXELS))


def _read_png(path: Path, slide: SlideFrame) -> tuple[np.ndarray, tuple[int, int], int]:
    """Every `step`th pixel as [H,W,C], the full size, and `step`."""
    # Not Image.open, whose own size limit lies below real masks.
    with PngImagePlugin.PngImageFile(path) as image:
        size, step = image.size, _step(image.size)
        limits.check_limit(math.prod(size), limits.MAX_MASK_PIXELS_AT_ONCE, "pixels", _SMALLER)
        _check_aspect(size, slide)
        pixels = np.asarray(image.convert("L") if _is_black_and_white_palette(image) else image)
    return np.atleast_3d(pixels[::step, ::step]), size, step


def _is_black_and_white_palette(image: Image.Image) -> bool:
    """Optimisers may give white the index 0. In any other palette, the index is the label."""
    if image.mode != "P":
        return False
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    used = palette[np.flatnonzero(image.histogram()[: len(palette)])]
    return bool(used.any() and np.isin(used.sum(axis=1), (0, 3 * 255)).all())


def _read_tiff(path: Path, slide: SlideFrame) -> tuple[np.ndarray, tuple[int, int], int]:
    """As `_read_png`, a tile at a time, since masks at full resolution are common."""
    with tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        if len(series.pages) > 1 or series.keyframe.imagedepth > 1:
            raise InputError("is a stack of images. Save the tumour's mask as a single image.")
        # The coarsest level of a pyramid that loses nothing against sampling.
        pages = [level.keyframe for level in series.levels]
        fine_enough = [p for p in pages if p.imagewidth * p.imagelength >= TRACED_PIXELS / 4]
        page = fine_enough[-1] if fine_enough else pages[0]
        size = (page.imagewidth, page.imagelength)
        limits.check_limit(math.prod(size), limits.MAX_MASK_PIXELS, "pixels", _SMALLER)
        limits.check_limit(
            math.prod(page.chunks), limits.MAX_MASK_PIXELS_AT_ONCE, "pixels in a strip", _SMALLER
        )
        _check_aspect((pages[0].imagewidth, pages[0].imagelength), slide)
        if page.samplesperpixel > 4 or len(page.dataoffsets) < math.prod(page.chunked):
            raise InputError("is not a plain grey or colour image. Save the mask as one.")
        step = _step(size)
        shape = (math.ceil(size[1] / step), math.ceil(size[0] / step), page.samplesperpixel)
        pixels = np.zeros(shape, dtype=page.dtype)
        for segment, (channel, _, top, left, _), _ in page.segments(maxworkers=1):
            if segment is not None:
                sampled = segment[0, -top % step :: step, -left % step :: step]
                target = pixels[math.ceil(top / step) :, math.ceil(left / step) :, channel:]
                fits = tuple(map(slice, np.minimum(sampled.shape, target.shape)))
                target[fits] = sampled[fits]
    return pixels, size, step


def _is_tumour(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels)
    channels = pixels.shape[2]
    if channels >= 3:
        stride = max(pixels.shape[:2]) // 256 + 1
        if len(np.unique(pixels[::stride, ::stride].reshape(-1, channels), axis=0)) > _MAX_COLOURS:
            raise InputError("is a picture, not a mask. Give an image that is 0 outside tumour.")
    if channels in (1, 3):
        return np.asarray(pixels.any(axis=2))
    coloured, visible = pixels[..., :-1].any(axis=2), pixels[..., -1] != 0
    # Black paint on a transparent layer is a mask too.
    return np.asarray(coloured & visible if coloured.any() or visible.all() else visible)
