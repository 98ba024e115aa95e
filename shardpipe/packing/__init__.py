"""`shardpipe pack`: loose files or a manifest go in, and new shards with a manifest come out.

`source.collect` lists every sample without reading its image. `job.run_job` then takes three steps,
which any number of ranks share: it stores the samples in parts, cuts those into shards, and writes
the manifests.

The call
    pack        `sp.pack`, which the command calls too
    arguments   their values, and their names in messages

Listing the samples
    source      tells a folder, Parquet, a COCO file and a manifest apart
    indexed     the samples of a manifest
    parquet/    the rows of Parquet files, in parts
    folder      the samples of a folder, put together with the files below
    files       finding and reading the files, and making keys of their names
    sidecars    which files are samples, and which are members of the one beside them
    metadata    a sample for each row of a table, with its caption and its columns
    labels      class numbers, from folders or from a column
    coco        a sample for each image of a COCO file
    annotations each one's objects as `boxes.json`
    yolo        each image's label file as `boxes.txt`, and what data.yaml declares
    keypoints   their count and their mirror, for the manifest
    pairs       masks and second images
    copies      samples that have the same image
    splits      the splits that a source declares, of which one is packed
    collection  what the listing gives: samples that can be read, and notes for the user
    spool       a list, a look-up table and a sort on disk, for whatever each sample has one of

Writing them
    job         the three steps, and the digest of all that they depend on
    order       each sample's split, its place in the shuffle, and its shard
    parts       reading, checking and resizing samples on threads, and storing a part
    shards      the shards, from the stored parts
    members     the members' roles, and the `fields` that reads them
    summary     the manifests with their columns, and the result
    resize      a sample's images fitted to their bucket, as a stream would fit them
    boxes       its boxes and their extras moved with them
    workspace   what is finished, kept through a kill; nothing gets its name until all is written
    output      what the output folder holds already, and the small files beside the manifests
"""
