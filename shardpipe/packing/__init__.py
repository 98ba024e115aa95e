"""`shardpipe pack`: loose files or a manifest go in, and new shards with a manifest come out.

`source.collect` lists every sample without reading its image. `pack.pack` then reads, checks and
resizes the samples on threads, and writes them in order.

Listing the samples
    source      tells a folder, a COCO file and a manifest apart, and lists a manifest's samples
    folder      the samples of a folder, put together with the files below
    files       finding and reading the files, and making keys of their names
    metadata    a sample for each row of a table, with its caption and its columns
    labels      class numbers, from folders or from a column
    coco        a sample for each image of a COCO file
    annotations each one's objects as `boxes.json`
    yolo        each image's label file as `boxes.txt`, and what data.yaml declares
    keypoints   their count and their mirror, for the manifest
    pairs       masks and second images
    splits      the splits that a source declares, of which one is packed
    collection  what the listing gives: samples that can be read, and notes for the user

Writing them
    pack        splits, shuffles, checks, resizes and writes
    resize      a sample's images fitted to their bucket, as a stream would fit them
    boxes       its boxes and their extras moved with them
    output      the shards and their folder, where nothing gets its name until all is written
"""
