"""The `fields=` argument that reads what was packed."""

import json
from collections import defaultdict

from shardpipe.codecs.table import is_spatial
from shardpipe.formats.limits import unzipped
from shardpipe.manifest.packed import NAME
from shardpipe.packing.boxes import BoxFormat, box_format
from shardpipe.packing.sample import Members
from shardpipe.schedule.fields import FIT_RECORD, OWN_KEYS, lay_out

_NAMES = {"txt": "caption", "cls": "label"}
_BOX_ARGUMENTS = {
    "yolo": 'format="yolo"',
    "xywh": 'format="xywh", path="boxes", labels="labels"',
}


class Inventory:
    """The members that the written samples have."""

    def __init__(self, masks: frozenset[str]) -> None:
        self._masks = masks
        self.labels: set[bytes | None] = set()  # the values of `cls`
        self._samples: set[frozenset[str]] = set()  # each set of extensions that one has
        self._boxes: dict[str, BoxFormat | None] = {}  # as the first that is not empty has them

    def add(self, members: Members) -> None:
        self.labels.add(members.get("cls"))
        self._samples.add(frozenset(members))
        for extension in members.keys() - self._boxes.keys():
            data = members[extension]
            if extension.endswith((".txt.gz", ".json.gz")):
                data = unzipped(extension, data)
            if (form := box_format(extension, data)) or data.strip():
                self._boxes[extension] = form

    def fields(self) -> str:
        """As Python code, for a program that has `import shardpipe as sp`."""
        extensions = set[str]().union(*self._samples) - {NAME, FIT_RECORD}
        main = lay_out({}, extensions - self._masks, False, self._together).picture
        fields = {"image": json.dumps(";".join(main))} if main else {}
        # Formats of one paired picture take turns, as mask.png and mask.gif.
        groups: defaultdict[str, list[str]] = defaultdict(list)
        for extension in sorted(extensions - set(main)):
            stem = extension.rpartition(".")[0]
            rivals = any(self._together(extension, other) for other in groups.get(stem, []))
            groups[stem if stem and is_spatial(extension) and not rivals else extension].append(
                extension
            )
        for name, group in groups.items():
            name = "boxes" if self._boxes.get(group[0]) else _NAMES.get(name, name)
            while name in fields or name in OWN_KEYS:
                name += "_"
            fields[name] = self._field(group)
        return "fields={" + ", ".join(f"{json.dumps(k)}: {v}" for k, v in fields.items()) + "}"

    def _field(self, group: list[str]) -> str:
        text = json.dumps(";".join(group))
        if form := self._boxes.get(group[0]):
            return f"sp.Boxes({text}, {_BOX_ARGUMENTS[form]})"
        if self._masks.intersection(group):
            return f"sp.Mask({text})"
        if is_spatial(group[0]) or all(group[0] in sample for sample in self._samples):
            return text
        return f"sp.Field({text}, optional=True)"

    def _together(self, first: str, second: str) -> bool:
        return any(first in sample and second in sample for sample in self._samples)
