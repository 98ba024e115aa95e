"""Bytes that were dear to get go in, and come out again for any process of the machine.

folder    the user's cache folder, and writes that happen whole or not at all
quota     keeps that folder to its size, across processes
eviction  what the folder holds, and what goes first
pins      keeps scans and manifests from eviction while they are in use
ranges    the ranges that were fetched from stores
entries   the pixel cache's files, each checked as it is read
owners    which stream has put which of them there
unpacked  shards that cannot be read by offset, copied once so that they can
"""
