"""A manifest and a stream's arguments go in, and a report of what a run would do comes out.

dry_run    a real training stream that opens no shard: its steps, and each sample's fate
names      the shape and the name of each bucket
waste      what buckets by length lose to padding and fillers, and advice on their edges
losses     the share of a picture that a crop cuts off, or of a bucket that it pads
summary    a dry run's counts, bucket by bucket
advice     what looks wrong in a summary, and the way out
lookup     one step, one sample or one rank, or all that is left out
wording    the parts of a summary that the terminal and the page both show
sheets     each bucket's worst crops, as thumbnails
strips     a few frames of a clip, in place of its thumbnail
boxes      a thumbnail's boxes, and which of them drop out
canvas     where the picture, its crop and its boxes lie on a thumbnail
figure     one thumbnail as HTML
page       the HTML report, styled by page.css
markup     HTML as a tree, in which text stays text
histogram  the page's chart
speed      one setting's speed and memory, measured in a process of its own
memory     how much memory a process and its descendants take
stages     where a sample's time goes: reading, decoding, resizing
"""
