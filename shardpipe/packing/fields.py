"""The `fields=` argument that reads what was packed."""

import json
from collections import defaultdict

from shardpipe.codecs.table import is_clip, is_spatial
from shardpipe.fields import OWN_KEYS, Choices
from shardpipe.manifest.packed import NAME
from shardpipe.packing.boxes import BoxFormat, box_format
from shardpipe.packing.sample import Members
from shardpipe.schedule.layout import FIT_RECORD, lay_out

_BATCH_KEYS = {"txt": "caption", "cls": "label"}


class Inventory:
    """The members that the written samples have. `yolo` and `video` are as in a `Collection`."""

    def __init__(self, masks: set[str], yolo: bool, video: bool) -> None:
        self._masks, self._yolo, self._video = masks, yolo, video
        self.labels: set[bytes | None] = set()  # the values of `cls`
        self._samples: set[frozenset[str]] = set()  # each set of extensions that a sample has
        self._boxes: dict[str, BoxFormat] = {}  # by extension

    def add(self, members: Members) -> None:
        self.labels.add(members.get("cls"))
        self._samples.add(frozenset(members))
        for extension in members.keys() - self._boxes.keys():
            if form := box_format(extension, members[extension], self._yolo):
                self._boxes[extension] = form

    def fields(self) -> str:
        """As Python code, for a program that has `import shardpipe as sp`."""
        extensions = set[str]().union(*self._samples) - {NAME, FIT_RECORD}
        main = lay_out({}, extensions - self._masks, False, self._together).picture
        fields = {"image": json.dumps(";".join(main))} if main else {}
        if clips := self._taking_turns(extensions, main):
            fields = {} if set(main) <= set(clips) else fields
            fields = {"video": f"sp.Video({json.dumps(';'.join(clips))})"} | fields
        for name, group in self._grouped(extensions - {*main, *clips}).items():
            name = "boxes" if group[0] in self._boxes else _BATCH_KEYS.get(name, name)
            while name in fields or name in OWN_KEYS:
                name += "_"
            fields[name] = self._field(group)
        return "fields={" + ", ".join(f"{json.dumps(k)}: {v}" for k, v in fields.items()) + "}"

    def _taking_turns(self, extensions: set[str], pictures: Choices) -> list[str]:
        """The main clip's formats, and those of the pictures if no sample has both."""
        clips: list[str] = []
        for extension in sorted(filter(is_clip, extensions), key=lambda e: ("." in e, e)):
            if self._video and not any(self._together(extension, other) for other in clips):
                clips.append(extension)
        apart = not any(self._together(clip, picture) for clip in clips for picture in pictures)
        return [*clips, *pictures] if clips and apart else clips

    def _grouped(self, extensions: set[str]) -> dict[str, list[str]]:
        """Formats that take turns, as mask.png and mask.gif, are one field."""
        groups: defaultdict[str, list[str]] = defaultdict(list)
        for extension in sorted(extensions):
            stem = extension.rpartition(".")[0]
            paired = stem and (is_spatial(extension) or extension in self._masks)
            paired = paired or (stem and self._video and is_clip(extension))
            taken = stem in extensions or any(
                self._together(extension, other) for other in groups.get(stem, [])
            )
            groups[stem if paired and not taken else extension].append(extension)
        if {"txt", "caption"} <= extensions and not self._together("txt", "caption"):
            groups["txt"] += groups.pop("caption")
        return groups

    def _field(self, group: list[str]) -> str:
        text = json.dumps(";".join(group))
        if form := self._boxes.get(group[0]):
            return f'sp.Boxes({text}, format="{form}")'
        if self._video and is_clip(group[0]):
            return f"sp.Video({text})"
        if self._masks.intersection(group):
            return f"sp.Mask({text})"
        if is_spatial(group[0]) or all(sample.intersection(group) for sample in self._samples):
            return text
        return f"sp.Field({text}, optional=True)"

    def _together(self, first: str, second: str) -> bool:
        return any(first in sample and second in sample for sample in self._samples)
