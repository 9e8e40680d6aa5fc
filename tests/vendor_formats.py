"""Writers of minimal vendor-format slides for OpenSlide, at 0.5 um/px. Image sides must be multiples of 256."""

import io
import struct

import numpy as np
import pydicom
import tifffile
from PIL import Image

JPEG_OPTIONS = {"tile": (256, 256), "compression": "jpeg", "compressionargs": {"level": 92}, "metadata": None}


def _split_blocks(pixels):
    return [
        ((x // 256, y // 256), pixels[y : y + 256, x : x + 256])
        for y in range(0, len(pixels), 256)
        for x in range(0, pixels.shape[1], 256)
    ]


def write_scn(directory, pixels):
    """Write a Leica SCN file whose scanned area starts at (512, 256)."""
    height, width = pixels.shape[:2]
    xml = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{(width + 1024) * 500}" sizeY="{(height + 512) * 500}"><image>
    <pixels sizeX="{width}" sizeY="{height}"><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
    <view sizeX="{width * 500}" sizeY="{height * 500}" offsetX="{512 * 500}" offsetY="{256 * 500}"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
    <illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
    </scanSettings></image></collection></scn>"""
    tifffile.imwrite(
        directory / "a.scn", pixels, description=xml, resolution=(2e4, 2e4), resolutionunit="CENTIMETER", **JPEG_OPTIONS
    )
    return directory / "a.scn"


def write_philips(directory, pixels):
    """Write a single-level Philips TIFF."""
    spacing = '<Attribute Name="DICOM_PIXEL_SPACING">"0.0005" "0.0005"</Attribute>'
    xml = f"""<?xml version="1.0"?><DataObject ObjectType="DPUfsImport"><Attribute Name="PIM_DP_SCANNED_IMAGES"><Array>
    <DataObject ObjectType="DPScannedImage"><Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>{spacing}
    <Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array><DataObject ObjectType="PixelDataRepresentation">
    {spacing}</DataObject></Array></Attribute></DataObject></Array></Attribute></DataObject>"""
    tifffile.imwrite(directory / "a.tiff", pixels, description=xml, software="Philips DP v1.0", **JPEG_OPTIONS)
    return directory / "a.tiff"


def write_ventana(directory, pixels):
    """Write a BIF file with one area of interest, whose tiles join without overlap."""
    row_count, column_count = (side // 256 for side in pixels.shape[:2])

    def get_tile_number(column, row):
        return (
            (row_count - 1 - row) * column_count
            + (column if (row_count - 1 - row) % 2 == 0 else column_count - 1 - column)
            + 1
        )

    pairs = [
        ("RIGHT", get_tile_number(column, row), get_tile_number(column + 1, row))
        for row in range(row_count)
        for column in range(column_count - 1)
    ]
    pairs += [
        ("UP", get_tile_number(column, row + 1), get_tile_number(column, row))
        for row in range(row_count - 1)
        for column in range(column_count)
    ]
    joint_template = '<TileJointInfo Direction="{}" Tile1="{}" Tile2="{}" OverlapX="0" OverlapY="0" Confidence="99"/>'
    joints = "".join(joint_template.format(*pair) for pair in pairs)
    xmp = f"""<EncodeInfo><SlideInfo><iScan/></SlideInfo><SlideStitchInfo>
        <ImageInfo AOIScanned="1" Width="256" Height="256"
    NumRows="{row_count}" NumCols="{column_count}" Pos-X="0" Pos-Y="0">{joints}</ImageInfo></SlideStitchInfo>
    <AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>""".encode()
    scan_xml = b'<iScan Magnification="20" ScanRes="0.5"/>'
    with tifffile.TiffWriter(directory / "a.bif", bigtiff=True) as tiff:
        for image, description, xml in ((pixels[:256, :256], "Label Image", scan_xml), (pixels, "level=0 mag=20", xmp)):
            tiff.write(image, description=description, extratags=[(700, 1, len(xml), xml, True)], **JPEG_OPTIONS)
    return directory / "a.bif"


def write_mrxs(directory, pixels):
    """Write an MRXS slide whose first row and column of camera positions are unscanned."""
    column_count, row_count = pixels.shape[1] // 256 + 1, len(pixels) // 256 + 1
    (directory / "a").mkdir()
    (directory / "a.mrxs").write_bytes(b"")
    data, entries = b"", b""
    for (column, row), block in _split_blocks(pixels):
        Image.fromarray(block).save(buffer := io.BytesIO(), "jpeg", quality=92)
        entries += struct.pack("<4i", (row + 1) * column_count + column + 1, len(data), buffer.tell(), 0)
        data += buffer.getvalue()
    (directory / "a" / "Data0000.dat").write_bytes(data)
    offset = len(header := b"01.02" + b"test")
    pointers = struct.pack("<7i", offset + 8, 0, offset + 12, 0, offset + 20, len(entries) // 16, 0)
    (directory / "a" / "Index.dat").write_bytes(header + pointers + entries)
    (directory / "a" / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_VERSION=1.9\nSLIDE_ID=test\nIMAGENUMBER_X={column_count}\nIMAGENUMBER_Y={row_count}\n"
        "OBJECTIVE_MAGNIFICATION=20\nCameraImageDivisionsPerSide=1\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=1\nHIER_0_NAME=Slide zoom level\nHIER_0_COUNT=1\n"
        "HIER_0_VAL_0_SECTION=LEVEL0\nNONHIER_0_NAME=Other\nNONHIER_0_COUNT=1\nINDEXFILE=Index.dat\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        "[LEVEL0]\nIMAGE_CONCAT_FACTOR=0\nOVERLAP_X=0\nOVERLAP_Y=0\nMICROMETER_PER_PIXEL_X=0.5\nMICROMETER_PER_PIXEL_Y=0.5\n"
        "IMAGE_FILL_COLOR_BGR=16777215\nDIGITIZER_WIDTH=256\nDIGITIZER_HEIGHT=256\nIMAGE_FORMAT=JPEG\n"
    )
    return directory / "a.mrxs"


def write_dicom(directory, pixels):
    """Write a directory with one tiled DICOM instance."""
    image, measures, group = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
    measures.PixelSpacing, group.PixelMeasuresSequence = [0.0005, 0.0005], [measures]
    frames = np.array([block for _, block in _split_blocks(pixels)])
    image.SOPClassUID, image.SeriesInstanceUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage, "1.2.3"
    image.set_pixel_data(frames, "RGB", 8)
    image.ImageType, image.DimensionOrganizationType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"], "TILED_FULL"
    image.TotalPixelMatrixRows, image.TotalPixelMatrixColumns = pixels.shape[:2]
    image.SharedFunctionalGroupsSequence = [group]
    (directory / "a").mkdir()
    image.save_as(directory / "a" / "1.dcm", enforce_file_format=True)
    return directory / "a"
