"""Pictures of flat rectangles, which show whether a box or a mask still lies on its object."""

import io
import json

import numpy as np
from PIL import Image

COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255)], np.uint8)  # of labels 0, 1 and 2
WIDTH, HEIGHT = 240, 120
# x, y, width, height. The centre square keeps the first, cuts the second, and loses the third.
OBJECTS = {0: (72, 12, 48, 36), 1: (150, 60, 60, 48), 2: (6, 24, 30, 60)}

# What makes an upright picture into the stored one, for each EXIF orientation.
_STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def classes(objects=OBJECTS, orientation=1):
    """Each pixel's label + 1, or 0."""
    values = np.zeros((HEIGHT, WIDTH), np.uint8)
    for label, (x, y, width, height) in objects.items():
        values[y : y + height, x : x + width] = label + 1
    return _STORED[orientation](values)


def encoded(array, format="PNG", orientation=1):
    options = {"quality": 98, "subsampling": 0} if format == "JPEG" else {}
    if orientation > 1:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    Image.fromarray(np.ascontiguousarray(array)).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def scene(objects=OBJECTS, orientation=1, format="JPEG"):
    palette = np.vstack([np.zeros((1, 3), np.uint8), COLOURS])
    return encoded(palette[classes(objects, orientation)], format, orientation)


def extent(where):
    """x0, y0, x1, y1 of the true pixels."""
    rows, columns = np.nonzero(np.asarray(where))
    return [int(v) for v in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]


def visible(image):
    """The box of each label that a [3, H, W] picture shows."""
    found = {label: np.asarray(image[label]) > 127 for label in range(3)}
    return {label: extent(where) for label, where in found.items() if where.sum() > 8}


def yolo(objects=OBJECTS):
    return "".join(
        f"{label} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}\n"
        for label, (x, y, w, h) in objects.items()
    )


def coco(*names, annotations=None, **image):
    """An annotation file in which each of the pictures shows `OBJECTS`."""
    images = [
        {"id": number, "file_name": name, "width": WIDTH, "height": HEIGHT} | image
        for number, name in enumerate(names, 1)
    ]
    if annotations is None:
        annotations = [
            {"image_id": each["id"], "category_id": label, "bbox": box}
            for each in images
            for label, box in OBJECTS.items()
        ]
    categories = [{"id": n, "name": name} for n, name in enumerate(["red", "green", "blue"])]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})
