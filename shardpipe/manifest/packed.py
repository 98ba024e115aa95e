"""The marks that `pack` leaves in a dataset, and that `inspect` reads."""

NAME = "name.txt"  # the member that keeps a sample's original name
DAMAGED = "damaged or missing samples"  # their entry among a manifest's ignored files
YOLO_BOXES = "boxes.txt"
COCO_BOXES = "boxes.json"
ANNOTATION_RECORD = "boxes-and-masks.json"  # the classes' names, and which members are masks
