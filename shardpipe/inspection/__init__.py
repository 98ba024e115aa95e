"""A stream's source and recipe go in, and a report of what a run would do comes out.

report      what `stream.report()` returns, and `shardpipe inspect` prints
dry_run     a real plan that opens no shard: its steps, and what becomes of each visit
losses      what a crop cuts off an image, or pads
summary     a dry run's counts, bucket by bucket
advice      what looks wrong in them, and the way out
lookup      one step, one sample or one rank, or all that is left out
tables      the parts of a summary that the terminal and the page both show
text        the reports as lines for a terminal
thumbnails  each bucket's worst crops and one step's rows, read from the shards
overlay     the masks, corners and keypoints that lie over a thumbnail
figures     thumbnails and histograms as HTML and SVG
page        the HTML report, styled by page.css

Two other commands do their work here:

damage      `sp.verify`: what is checked of a member, and the report
verify      reads every sample for it, in processes
bench       a loader's speed and memory, and where a sample's time goes
memory      the memory of a tree of processes; apart from `bench`, since it needs no torch
"""
