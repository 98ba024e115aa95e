"""Lightning, on two ranks that it starts itself, after the loaders were built."""

import sys

from support import run
from support.frameworks import EPOCHS, HERE, STEPS, VAL_MEAN, Launch


def test_lightning(tmp_path, subtests):
    launch = Launch(tmp_path)
    run(sys.executable, HERE / "ranks_lightning.py", **launch.options)
    results = launch.results()
    refusals = results.pop("refusals")[0]

    for name, ranks in results.items():
        with subtests.test(f"resumes with the next batch: {name}"):
            launch.check_resume(ranks)

        with subtests.test(f"keeps whole epochs, and its workers: {name}"):
            length = 3 if name == "limit_train_batches" else STEPS
            for rank in ranks:
                life = rank["second"]
                batches = range(rank["saved"], STEPS * EPOCHS)
                assert life["places"] == [list(divmod(batch, length)) for batch in batches]
                assert len(life["workers"]) == (2 if "no validation" in name else 3)
                assert not [text for text in life["warnings"] if "not resumable" in text]

    with subtests.test("validates when asked, each sample once, after a sanity check too"):
        for name, steps in (
            ("mid-epoch", [7, 14, 21]),
            ("val_check_interval", [3, 6, 10, 13, 17, 20]),
        ):
            for rank in results[name]:
                passes = rank["first"]["validations"] + rank["second"]["validations"]
                assert passes == [[step, VAL_MEAN] for step in steps]
                assert rank["first"]["sanity"] == 2
                assert len(rank["first"]["workers"]) == 3

    with subtests.test("a scheduler is told the true count of steps"):
        for name, steps in ("mid-epoch", 21), ("max_steps, mid-epoch", 21), ("accumulation", 12):
            assert results[name][0]["second"]["schedule"] == [steps, steps]

    with subtests.test("a loader of the wrong kind is refused"):
        assert "train must be Loader(TrainStream(...)), not a Loader of <ValStream" in refusals[0]
        assert "val must be Loader(ValStream(...)), not <ValStream" in refusals[1]
