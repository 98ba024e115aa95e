"""A stream's source and recipe go in, and a report of what a run would do comes out.

report     what `stream.report()` returns
dry_run    a real plan that opens no shard: its steps, and each visit's fate
runs       that of training, and that of validation
part       one of its sources, and the picture to show
names      the shape and the name of each bucket
waste      what buckets by length lose to padding and fillers, and advice on their edges
losses     the share of a picture that a crop cuts off, or of a bucket that it pads
summary    a dry run's counts, bucket by bucket
advice     what looks wrong in a summary, and the way out
lookup     one step, one sample or one rank, or all that is left out
wording    the parts of a summary that the terminal and the page both show
text       the reports as lines; `terminal` lays out their tables
sheets     each bucket's worst crops, and one step's rows, as thumbnails
strips     a few frames of a clip, in place of its thumbnail
boxes      a thumbnail's boxes, and which of them drop out
canvas     where the picture, its crop and its boxes lie on a thumbnail
figure     one thumbnail as HTML
page       the HTML report, styled by page.css
markup     HTML as a tree, in which text stays text
histogram  the page's chart of aspect ratios; `column_charts` has those of the columns
speed      one setting's speed and memory, measured in a process of its own
memory     how much memory a process and its descendants take
stages     where a sample's time goes: reading, decoding, resizing
"""
