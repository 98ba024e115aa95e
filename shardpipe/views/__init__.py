"""A manifest goes in, and some of its samples come out, each with the visits that it is to have.

view       `View`: the samples, their columns and their repeats. `Dataset` is its public face.
built_in   the columns that the index itself gives, such as `width`
condition  the text that `where` takes, parsed and evaluated
weights    `repeat` and `balance`, as visits for each sample
split      `split`, which keeps the samples of one image together
save       a view written as a manifest
"""
