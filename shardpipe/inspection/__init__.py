"""What a run would do, found out before it starts.

speed    one setting's speed and memory, measured in a process of its own
stages   where a sample's time goes: reading, decoding, resizing
"""
