"""A loader's worker processes: jobs go out over a socket, and batches come back in shared memory.

pool       the workers, as the trainer's process sees them
main       what runs in a worker, and what ties its life to the trainer's
snapshot   tells whether a transform has changed one of the script's objects
tensors    pickles a batch, with its tensors outside the pickle
transport  carries that back, and lends the tensors' memory to the trainer
"""
