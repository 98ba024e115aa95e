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
    columns      its caption column, and cells that are no caption or label
    labels       class numbers, from folders or from a column
    coco         an entry for each image of a COCO file
    coco_boxes   that image's annotations as `boxes.json`
    yolo         each picture's label file as `boxes.txt`, and the names of the classes
    pairs        masks and second pictures
    keys         any file name to a safe and unique key

Writing them
    pack         splits, shuffles, checks, resizes and writes
    resize       a sample's pictures fitted to their bucket, as a stream would fit them
    boxes        its boxes moved with them
    shards       samples written to tars of a limited size, each indexed as it is closed
    recorded     the columns of their manifest
    output       the output folder, where nothing gets its name until everything is written

Telling the user
    fields       the `fields=` that reads what was written
    advice       the form of a line about what was not used, or was guessed
    findings     what the contents of the samples give away
    coordinates  members with boxes or points that a resize cannot move
    layout       what the names in a folder give away
    splits       folders that are splits, told from classes
    words        the words in a name, and those that datasets use for their parts
    unsupported  files that are not read, and the way out for each
"""
