"""Adapters for trainers that own the loop. Each module imports its framework; this one none.

epochs        a loader as such trainers expect one: a fixed length, and as many batches as asked
lightning     a DataModule
transformers  a Trainer

Loops that users write themselves need no adapter.
"""
