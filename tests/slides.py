"""Small slide files for tests."""

import struct

import cv2
import numpy as np
import simplejpeg
import tifffile

from data_prep.demo import draw_slide

GLASS = 243


def tissue(height, width, seed=0):
    """Stained texture with no glass."""
    side = 2 * max(height, width)
    return draw_slide(side, 1, np.random.default_rng(seed))[0][side // 4 :, side // 4 :][
        :height, :width
    ].copy()


def write_svs(path, pixels, mpp=2.0, steps=(1,), magnification=20, label=None, **options):
    header = f"Aperio Image Library|AppMag = {magnification}" + (f"|MPP = {mpp}" if mpp else "")
    options = {"compression": "jpeg", "compressionargs": {"level": 95}} | options
    with tifffile.TiffWriter(path) as tiff:
        for step in steps:
            size = pixels.shape[1] // step, pixels.shape[0] // step
            level = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
            tiff.write(level, tile=(128, 128), description=header, metadata=None, **options)
        if label is not None:
            for name in ("label", "macro"):
                described = f"Aperio Image Library\n{name} 64x64"
                tiff.write(label, description=described, metadata=None, subfiletype=1)
    return path


def damage_tiles(path, indices, junk=b"\0"):
    with tifffile.TiffFile(path) as tiff:
        spans = [(tiff.pages[0].dataoffsets[i], tiff.pages[0].databytecounts[i]) for i in indices]
    with path.open("r+b") as file:
        for offset, length in spans:
            file.seek(offset + length // 2)
            file.write((junk * length)[: length - length // 2])


def write_mrxs(path, images, across, down, mpp=2.0, fill_bgr=0xFFFFFF):
    """A one-level MIRAX slide from {(column, row): square image}. The rest was not scanned."""
    folder = path.with_suffix("")
    folder.mkdir()
    path.write_bytes(simplejpeg.encode_jpeg(tissue(64, 64)))
    side = len(next(iter(images.values())))
    data, entries = b"", b""
    for (column, row), image in sorted(images.items(), key=lambda item: item[0][::-1]):
        encoded = simplejpeg.encode_jpeg(np.ascontiguousarray(image), 95)
        entries += struct.pack("<4i", row * across + column, len(data), len(encoded), 0)
        data += encoded
    (folder / "Data0000.dat").write_bytes(data)
    head = b"01.02" + b"slide"
    start = len(head)
    # The two roots, the level's pointer, its empty first page, and its page of images.
    pointers = struct.pack("<7i", start + 8, 0, start + 12, 0, start + 20, len(images), 0)
    (folder / "Index.dat").write_bytes(head + pointers + entries)
    (folder / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_VERSION=01.03\nSLIDE_ID=slide\nIMAGENUMBER_X={across}\n"
        f"IMAGENUMBER_Y={down}\nOBJECTIVE_MAGNIFICATION=20\nCameraImageDivisionsPerSide=1\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=1\nINDEXFILE=Index.dat\n"
        "HIER_0_NAME=Slide zoom level\nHIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL\n"
        "NONHIER_0_NAME=Other\nNONHIER_0_COUNT=1\nNONHIER_0_VAL_0=Other\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        f"[LEVEL]\nIMAGE_CONCAT_FACTOR=0\nOVERLAP_X=0\nOVERLAP_Y=0\nIMAGE_FORMAT=JPEG\n"
        f"MICROMETER_PER_PIXEL_X={mpp}\nMICROMETER_PER_PIXEL_Y={mpp}\n"
        f"IMAGE_FILL_COLOR_BGR={fill_bgr}\nDIGITIZER_WIDTH={side}\nDIGITIZER_HEIGHT={side}\n"
    )
    return path
