"""What a run would do, found out before it starts.

dry_run    a real training stream that opens no shard: its steps, and each sample's fate
summary    a dry run's counts, bucket by bucket
advice     what looks wrong in a summary, and the way out
lookup     one step, one sample or one rank, or all that is left out
wording    the parts of a summary that the terminal and the page both show
sheets     each bucket's worst crops, as thumbnails
page       the HTML report, built with `markup`; `histogram` draws its chart
speed      one setting's speed and memory, measured in a process of its own
stages     where a sample's time goes: reading, decoding, resizing
"""
