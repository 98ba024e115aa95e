"""Until its importers have switched to `manifest.view`."""

from shardpipe.dataset.condition import filter_or_refuse as chosen
from shardpipe.manifest.view import HasView, View, refuse_pair, view_of

__all__ = ["HasView", "View", "chosen", "refuse_pair", "view_of"]
