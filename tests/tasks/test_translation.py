"""Translation from the command line."""

import json
import math

import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from mlperf_logging.compliance_checker.mlp_parser import parse_file

import lmp
from lmp.tasks.translate.task import TranslateTask
from tests.support import folder, interrupted_at, kept_steps, run, run_json, values
from tests.tasks.support import pairs, train_case, write_pairs

LEARNED = {"train.steps": 200, "train.batch_size": 24, "train.log_every": 50, "model.layers": 2}
LEARNED |= {"model.width": 64, "model.dropout": 0.0, "optim.weight_decay": 0.0}


@pytest.fixture(scope="module", params=["translate", "gnmt"])
def learned(request, data, shared_cache):
    separate = {"tokenizer.separate": request.param == "gnmt", "train.average_ratio": 0.1}
    train_case(data, request.param, f"learned-{request.param}", LEARNED | separate)
    return f"learned-{request.param}"


def test_eval_scores_the_lines_that_generate_writes(learned, tmp_path):
    found = pairs(40, seed=1)
    source, target = write_pairs(tmp_path, found)
    lines = run("generate", learned, "--input", source).stdout.splitlines()
    scores, references = run_json("eval", learned, source, target), [[b for _, b in found]]
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(lines, references).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(lines, references).score)
    assert scores["bleu"] > 50
    assert scores["wer"] < 0.4
    assert "case:mixed|eff:no|tok:13a" in scores["signature"]
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
    average = run_json("eval", learned, "--checkpoint", "average")["loss"]
    assert values(learned, "valid/average/loss")[-1] == pytest.approx(average, rel=1e-5)
    assert b"Reference:" in next((folder(learned) / "tensorboard").iterdir()).read_bytes()


def test_n_lines_give_n_lines_in_order(learned):
    lines = ["eins zwei", "", "drei " * 60, "  ", "vier\u2028acht\x85\tzwei\reins", "eins zwei"]
    result = run("generate", learned, "--input", "-", stdin="\n".join(lines))
    found = result.stdout.splitlines()
    assert [bool(line) for line in found] == [True, False, True, False, True, True]
    assert found[0] == found[-1] == "one two"
    assert "in parts" in result.stderr
    joined = run_json("generate", learned, "eins zwei drei. vier acht zwei. eins sechs. drei")
    assert len(joined[0]["text"].split()) >= 8


@pytest.mark.parametrize("coverage", [0.0, 0.5])
def test_padding_and_batch_order_change_no_translation(learned, coverage):
    model, sources = lmp.load(learned), [source for source, _ in pairs(12, seed=2)]

    def ids(texts):
        return [result["ids"] for result in lmp.generate(model, texts, coverage_penalty=coverage)]

    assert ids(sources) == ids(sources[::-1])[::-1] == [ids(source)[0] for source in sources]


@torch.no_grad()
def test_a_beam_of_one_is_greedy_decoding_without_a_cache(learned):
    model = lmp.load(learned)
    network, tokenizer = model._network, model._stored.tokenizer
    for text, _ in pairs(5, seed=3):
        source = torch.tensor([[*tokenizer.source_side.encode(text), tokenizer.end_id]])
        lengths, ids = torch.tensor([source.shape[1]]), [tokenizer.start_id]
        while len(ids) == 1 or ids[-1] != tokenizer.end_id:
            hidden = network.decode(network.encode(source, lengths), lengths, torch.tensor([ids]))
            ids.append(int(network.logits(hidden[0, -1]).argmax()))
        assert lmp.generate(model, text, beam=1)[0]["ids"] == ids[1:-1]


@torch.no_grad()
def test_the_two_terms_are_torchs_label_smoothing(learned):
    model = lmp.load(learned)
    network, stored = model._network, model._stored
    task = TranslateTask(stored.settings, stored.tokenizer, None, network)
    batch = task.collate([([7, 8, 9], [10]), None, ([7], [11, 12, 13])])
    sums = task.objective(batch)
    hidden = network.decode(task.objective.embed(batch), batch["lengths"], batch["inputs"])
    logits, targets = network.logits(hidden).flatten(0, 1), batch["targets"].flatten()
    for alpha in (0.0, 0.1):
        wanted = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=alpha)
        torch.testing.assert_close(sums["cross_entropy"] + alpha * sums["smoothing"], wanted)


def events(name):
    lines, errors = parse_file(folder(name) / "mlperf.log", "5.0.0")
    assert not errors
    return [(line.key, line.value) for line in lines]


@pytest.mark.usefixtures("exp")
def test_a_target_stops_the_run_and_missing_it_is_a_failure(data):
    settings = {"train.steps": 400, "train.batch_size": 38, "train.mlperf_log": True}
    settings |= {"data.keep_apart": False}  # Ten steps make an epoch.
    train_case(data, "translate", "easy", settings | {"train.best_by": "chrf", "train.target": 30})
    scores = values("easy", "valid/chrf")
    assert max(scores[:-1]) < 30 <= scores[-1]
    assert kept_steps("easy")[-1] == 10 * len(scores) < 400
    assert events("easy")[-1][1]["metadata"]["status"] == "success"

    settings |= {"train.steps": 20, "train.target": 99}
    with interrupted_at(13):
        train_case(data, "translate", "hard", settings, status=130)
    result = train_case(data, "translate", "hard", settings, "--json", status=1)
    assert "missed its target" in result.stderr
    assert json.loads(result.stdout)["target_reached"] is False
    epoch = "block_start epoch_start epoch_stop eval_start eval_accuracy eval_stop block_stop "
    timed = [key for key, _ in events("hard") if key.endswith(("start", "stop", "accuracy"))]
    assert timed == f"init_start init_stop run_start {epoch * 2} run_stop".split()
    assert events("hard")[-1][1]["metadata"]["status"] == "aborted"
    assert "bleu" in run("runs").stdout


@pytest.mark.usefixtures("exp")
@pytest.mark.parametrize("batching", ["tokens", "buckets", "shards", "random"])
def test_an_epoch_trains_on_every_kept_pair_once(data, batching):
    settings = {"train.steps": None, "train.batch_size": None, "train.batch_tokens": 128}
    settings |= {"task.batching": batching, "tokenizer.kind": "whitespace", "model.context": 5}
    valid = [f"--valid={data / name}" for name in ("pairs.de", "pairs.en")]
    settings |= {"task.min_length": 2, "data.keep_apart": False}
    result = train_case(data, "translate", "run", settings, *valid, "--epochs", 1, "--json")
    lengths = [len(target.split()) for _, target in pairs(400)]
    assert json.loads(result.stdout)["tokens"] == sum(n + 1 for n in lengths if 2 <= n <= 4)
    assert f"Dropped {lengths.count(5)} of 400 pairs, which have a side longer" in result.stderr
    assert f"Dropped {lengths.count(1)} of 400 pairs, which have a side shorter" in result.stderr
    assert 0 <= min(values("run", "train/padding")) <= max(values("run", "train/padding")) < 0.4


@pytest.mark.usefixtures("exp")
@pytest.mark.parametrize("key", ["data.field", "data.pair_field"])
def test_aligned_files_have_no_columns_to_name(data, key):
    result = train_case(data, "translate", "run", {key: "en"}, "--dry-run", status=2)
    assert f"{key} has no effect on this data" in result.stderr
