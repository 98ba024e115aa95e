"""What a user typed goes in, and a list of shards comes out.

expand      brace patterns, `::` lists, text files and `allow_pipe`; it calls the others
folders     a folder or a glob, on a disk or in a store
splits      the words that name a split, and the refusal of a folder or glob that holds several
json_lists  the lists of shards that other libraries write
"""
