"""Accelerate and the transformers Trainer, on two ranks."""

from pytest import approx
from support import stock_models, torchrun
from support.frameworks import EPOCHS, HERE, VAL, VAL_MEAN, Launch, joined

SPLIT = "already split between ranks"
REFUSALS = {
    "dispatched": SPLIT,
    "dispatched, spawned": SPLIT,
    "split": SPLIT,
    "split, forked": SPLIT,
    "stock Trainer": "shardpipe.frameworks.transformers.Trainer",
    "stream": "train_dataset must be Loader(TrainStream(...)), not <TrainStream",
    "swapped": "eval_dataset must be Loader(ValStream(...)), not a Loader of <TrainStream",
    "no arguments": "batch_transform",
    "batch metrics": "batch_eval_metrics",
    "no position": "ignore_data_skip=True",
    "no valid": 'takes batch["valid"]',
}


def test_accelerate_and_transformers(tmp_path, subtests, monkeypatch):
    launch = Launch(tmp_path)
    monkeypatch.chdir(tmp_path)
    stock_models.write_ids("ids.tar")
    torchrun(2, HERE / "ranks_huggingface.py", **launch.options)
    results = launch.results()
    refusals, evaluations, restarted = map(
        results.pop, ("refusals", "evaluations", "ignore_data_skip")
    )
    stock, replica = results.pop("stock models"), results.pop("one replica")

    alone = {
        name: stock_models.train_and_evaluate(make(), "ids.tar", batch_size=4)
        for name, make in stock_models.MODELS.items()
    }
    for name, expected in alone.items():
        with subtests.test(f"a stock model learns and scores as on one rank: {name}"):
            for rank in stock:
                assert set(rank[name]["seen"]) <= set(stock_models.KEPT)
                for part in "weights", "loss", "numbers":
                    assert rank[name][part] == approx(expected[part], abs=1e-5)

    with subtests.test(
        "the ranks of one replica get the same batches, and each sample counts once"
    ):
        for rank in replica:
            assert list(dict.fromkeys(rank["seen"])) == alone["llama"]["seen"]
            assert rank["numbers"] == stock_models.KEPT

    for name, ranks in results.items():
        with subtests.test(f"resumes with the next batch: {name}"):
            launch.check_resume(ranks)

    with subtests.test("ignore_data_skip starts the data again"):
        assert joined(restarted) == launch.expected[:1]

    with subtests.test("the Trainer's loss counts each sample once"):
        for rank in results["Trainer, mid-epoch"]:
            assert rank["second"]["eval_loss"] == approx([VAL_MEAN] * EPOCHS)

    with subtests.test("metrics and predictions have each sample once, beside its label"):
        for rank in evaluations:
            pairs = zip(rank["predictions"], rank["labels"], strict=True)
            assert sorted(pairs) == [(number, number % 10) for number in range(VAL)]
            assert rank["metrics"]["eval_named_rows"] == VAL
            assert rank["metrics"]["eval_named_top"] == VAL - 1

    for name, words in REFUSALS.items():
        with subtests.test(f"refused on both ranks: {name}"):
            assert [words in rank[name] for rank in refusals] == [True, True], refusals[0][name]
