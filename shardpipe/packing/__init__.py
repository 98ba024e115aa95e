"""`shardpipe pack`: from loose files, or from a manifest, to new shards with their own manifest.

`source.collect` lists every sample without reading any. `pack.pack` then reads, checks and resizes
the samples on threads, and writes them in order.

Listing the samples
    source       tells a folder, a COCO file and a manifest apart
    sample       what the listing gives: a `Collection` of samples that can be read
    manifest     the samples of a manifest
    folder       the samples of a folder, put together from the files below
    files        the files under a folder, found by names that were typed elsewhere
    entry        one picture, and where each of its members will come from
    rows         an entry for each row of a metadata.jsonl or metadata.csv
    columns      its caption column
    labels       class numbers, from folders or from a column
    coco         an entry for each image of a COCO file
    coco_boxes   that image's annotations as `boxes.json`
    yolo         each picture's label file as `boxes.txt`, and what data.yaml declares
    pairs        masks and second pictures
    splits       the splits that a source declares, of which one is packed
    layout       masks that no flag names, and that would become samples
    words        the words that datasets use for their parts
    keys         any file name to a safe and unique key

Writing them
    pack         splits, shuffles, checks, resizes and writes
    resize       a sample's pictures fitted to their bucket, as a stream would fit them
    boxes        its boxes moved with them
    findings     members that a resize would spoil or leave behind
    coordinates  those of them that hold boxes or points
    shards       samples written to tars of a limited size, each indexed as it is closed
    recorded     the columns of their manifest
    output       the output folder, where nothing gets its name until everything is written

Telling the user
    fields       what each member is, and the `fields=` that reads them
    advice       the form of a line about what samples lack
"""
