"""A loader's worker processes: jobs go out over a socket, batches come back in shared memory.

pool       the workers, as the trainer's process sees them
main       what runs in a worker
lifetime   ties a worker's life to the trainer's, and shields it from signals
transport  a batch on its way back: `tensors` pickles it, `channel` carries the messages, and
           `slabs` maps the shared memory in the trainer
"""
