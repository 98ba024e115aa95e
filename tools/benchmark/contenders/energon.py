# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"
"""Megatron Energon: a crude dataset, and a task encoder that groups by bucket."""

from megatron import energon

from tools.benchmark.comparison.fitting import Sample, Size, bucket_of, fit_with_pillow
from tools.benchmark.comparison.job import Batch, Job
from tools.benchmark.contenders import Batches
from tools.benchmark.contenders.batching import make_batch


@energon.edataclass
class Undecoded(energon.Sample):
    members: Sample


@energon.stateless
def _cook(sample: Sample) -> Undecoded:
    return Undecoded(**energon.basic_sample_keys(sample), members=sample)


class Encoder(energon.TaskEncoder):
    cookers = (energon.Cooker(_cook),)
    decoder = None  # the default would turn each whole picture into floats

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def batch_group_criterion(self, sample: Undecoded) -> tuple[Size | None, None]:
        return bucket_of(sample.members, self.job), None

    @energon.stateless
    def batch(self, samples: list[Undecoded]) -> Batch:
        members = [sample.members for sample in samples]
        return make_batch(self.job, bucket_of(members[0], self.job), members, fit_with_pillow)


def with_pillow(job: Job, workers: int) -> Batches:
    dataset = energon.get_train_dataset(
        job.data.folder,
        batch_size=job.batch_size,
        shuffle_buffer_size=job.shuffle_buffer,
        max_samples_per_sequence=100,
        task_encoder=Encoder(job),
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=workers),
    )
    yield from energon.get_loader(dataset)
