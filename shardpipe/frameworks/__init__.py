"""Adapters for trainers that own the loop. Importing this package loads none of them.

epochs        a loader as such trainers expect one: a fixed length, and as many batches as asked
inputs        a model's arguments, made of the valid rows alone
lightning     a DataModule
transformers  a Trainer; `evaluation` gathers its results

Loops that users write themselves need no adapter.
"""
