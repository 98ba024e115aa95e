"""Images of coloured shapes, with every kind of label that COCO and YOLO files hold."""

import json

import numpy as np
from PIL import Image, ImageDraw

from support.commands import result, write_folder
from support.scenes import COLOURS, encoded

SIZES = [(96, 72), (64, 100), (80, 80), (120, 60)]  # width, height
NAMES, MIRROR = ["nose", "left_fin", "right_fin"], [0, 2, 1]
EXTRAS = "masks", "keypoints", "corners", "crowd", "area", "index"


def shapes(number, scale=1):
    """By label, the corners of a turned box in each half of the image. Image 0 is a background."""
    random, size = np.random.default_rng(number), np.array(SIZES[number % len(SIZES)]) * scale
    found = {}
    for label in (1, 2) if number else ():
        angle = random.uniform(0.2, 1.3)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (0.2, 0.12) * min(size)
        found[label] = (offsets @ turn + size * (label / 2 - 0.25)).round(2)
    return found


def keypoints_of(corners):
    """Inside the shape. The left fin is on the left, as it is again in a mirrored image."""
    centre, reach = corners.mean(axis=0), np.linalg.norm(corners[1] - corners[2]) / 4
    return np.c_[centre + np.array([[0, -reach], [-reach, 0], [reach, 0]]), [2, 1, 2]].round(2)


def label_map(number, scale=1):
    """Each pixel's label, drawn eight times as fine."""
    width, height = np.array(SIZES[number % len(SIZES)]) * scale
    fine = Image.new("L", (8 * width, 8 * height))
    for label, corners in shapes(number, scale).items():
        ImageDraw.Draw(fine).polygon((8 * corners - 0.5).ravel().tolist(), label)
    return np.array(fine)[4::8, 4::8]


def image_of(number, scale=1):
    """Label 1 is green, and label 2 is blue."""
    return np.vstack([[0, 0, 0], COLOURS[1:]]).astype(np.uint8)[label_map(number, scale)]


def runs_of(mask):
    edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0))
    return {"size": mask.shape, "counts": np.diff([0, *edges, mask.size]).tolist()}


def coco_file(count, scale=1, runs=True):
    """With `runs`, label 2 has a run-length mask, and in every third image it is a crowd."""
    images, annotations = [], []
    for number in range(count):
        labels = label_map(number, scale)
        size = {"height": labels.shape[0], "width": labels.shape[1]}
        images.append({"id": 100 + number, "file_name": f"{number}.png"} | size)
        for label, corners in shapes(number, scale).items():
            is_mask = runs and label == 2
            annotation = {
                "id": len(annotations) + 1,
                "image_id": 100 + number,
                "category_id": label,
                "bbox": [*corners.min(axis=0), *np.ptp(corners, axis=0)],
                "area": int((labels == label).sum()),
                "iscrowd": int(is_mask and number % 3 == 0),
                "segmentation": runs_of(labels == label) if is_mask else [list(corners.ravel())],
                "keypoints": list(keypoints_of(corners).ravel()),
                "num_keypoints": 3,
            }
            annotations.append(annotation)
    categories = [{"id": n, "name": str(n), "keypoints": NAMES} for n in (1, 2)]
    return {"images": images, "annotations": annotations, "categories": categories}


def pack_coco(folder, count, *flags, document=None):
    """Returns the manifest."""
    files = {f"{number}.png": encoded(image_of(number)) for number in range(count)}
    write_folder(folder, files | {"coco.json": json.dumps(document or coco_file(count))})
    result("pack", folder / "coco.json", "-o", folder / "shards", "--no-shuffle", *flags)
    return folder / "shards/manifest.json"


def pack_yolo(folder, count, *flags, pose=False):
    """As oriented boxes, which are polygons too, or as boxes with keypoints."""
    files = {"data.yaml": "nc: 3\n" + f"kpt_shape: [3, 3]\nflip_idx: {MIRROR}" * pose}
    for number in range(count):
        size, lines = SIZES[number % len(SIZES)], ""
        for label, corners in shapes(number).items():
            numbers = (corners / size).ravel()
            if pose:
                box = np.array([corners.mean(axis=0), np.ptp(corners, axis=0)]) / size
                numbers = np.append(box, keypoints_of(corners) / (*size, 1))
            lines += " ".join(map(str, [label, *numbers])) + "\n"
        files[f"images/{number}.png"] = encoded(image_of(number))
        files |= {f"labels/{number}.txt": lines} if lines else {}
    write_folder(folder, files)
    result("pack", folder / "images", "-o", folder / "shards", "--yolo", "--no-shuffle", *flags)
    return folder / "shards/manifest.json"


def check_target(image, target):
    """Each extra lies on what the [3, H, W] image shows, which may be several shapes of a label."""
    shown = np.asarray(image) > 127
    assert len({len(values) for values in target.values()}) == 1
    for number, label in enumerate(target["labels"].tolist()):
        x0, y0, x1, y1 = target["boxes"][number].tolist()
        if "masks" in target:
            mask = target["masks"][number].numpy()
            assert mask.shape == shown.shape[1:] and mask.max(initial=0) <= 1
            box = slice(round(y0), round(y1)), slice(round(x0), round(x1))
            slack = 0.5 * (x1 - x0 + y1 - y0) + 0.06 * mask.sum()
            assert (mask[box] != shown[label][box]).sum() + mask.sum() - mask[box].sum() <= slack
        if "keypoints" in target:
            nose, left, right = keypoints = target["keypoints"][number].tolist()
            for x, y, visibility in keypoints:
                rows, columns = (slice(max(int(v) - 1, 0), int(v) + 2) for v in (y, x))
                assert shown[label, rows, columns].any() if visibility else x == y == 0
            assert not (left[2] and right[2]) or left[0] < right[0]
            assert not (left[2] and nose[2]) or left[0] < nose[0]
        if "corners" in target:
            corners = target["corners"][number].numpy()
            assert (corners.min(axis=0) - 0.01 < (x0, y0)).all()
            assert (corners.max(axis=0) + 0.01 > (x1, y1)).all()
            for share, is_inside in (0.6, True), (1.5, False):  # of the way from centre to corner
                for x, y in corners.mean(axis=0) * (1 - share) + corners * share:
                    if x0 + 1 < x < x1 - 1 and y0 + 1 < y < y1 - 1:
                        assert shown[label, int(y), int(x)] == is_inside
