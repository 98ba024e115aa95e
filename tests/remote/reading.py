"""Reads objects without a stream."""

from shardpipe.storage.whole import open_whole


def whole(url):
    with open_whole(url) as opened:
        return opened.file.read()
