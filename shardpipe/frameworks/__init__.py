"""Adapters for trainers that own the loop: a `Loader` goes in, and the trainer's batches come out.

Importing this package loads no trainer. A loop that you write yourself needs no adapter.

batches       as many batches as a trainer asks for, with only the valid rows where it must
lightning     a DataModule
transformers  a Trainer
evaluation    gathers that Trainer's results from all ranks
"""
