"""Data sets and models on the Hub, fetched by the real clients from a mock on loopback."""

import io
import json
import pickle
import socket
import threading
import time
import zipfile
from contextlib import contextmanager

import datasets
import huggingface_hub
import pytest
from huggingface_hub import constants

from lmp.errors import InputError, RunError
from lmp.interop.hf_files import Weights, open_files
from lmp.preparing import executors
from tests.data.mock_hub import COMMIT, MockHub
from tests.data.support import (
    TEXTS,
    corpus_of,
    dataset_of,
    examples,
    json_lines,
    read,
    text_dataset,
    write,
)
from tests.interop.support import byte_level_tokenizer, publish
from tests.preparing.support import kept, prepare, zipped
from tests.support import run

TALES = {"train.jsonl": json_lines(TEXTS).encode(), "test.jsonl": json_lines(["unseen"]).encode()}
CONFIGS = b"""---
configs:
- {config_name: short, data_files: test.jsonl}
- {config_name: long, data_files: train.jsonl}
---
"""
FEATURES = b"""---
dataset_info:
  features:
  - {name: tokens, sequence: string}
  - name: ner_tags
    sequence: {class_label: {names: [O, B-PER, I-PER]}}
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch, cache):
    server, look_up = MockHub(), socket.getaddrinfo
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def only_the_mock(host, port, *arguments, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"{host} is not the mock Hub.")
        return look_up(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The clients wait between attempts.
    file = "/{repo_id}/resolve/{revision}/"
    for module, name, value in [
        (constants, "ENDPOINT", server.url),
        (constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + file + "{filename}"),
        (constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
        (constants, "HF_HUB_OFFLINE", False),
        (constants, "HF_HUB_DISABLE_TELEMETRY", True),
        (constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
        (datasets.config, "HF_ENDPOINT", server.url),
        (datasets.config, "HUB_DATASETS_URL", f"{server.url}/datasets{file}{{path}}"),
        (datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets"),
        (datasets.config, "HF_HUB_OFFLINE", False),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (datasets.config, "USE_PARQUET_EXPORT", False),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.chdir(tmp_path)
    server.repositories["org/tales"] = dict(TALES)
    yield server
    server.shutdown()
    server.server_close()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def test_a_local_folder_of_the_same_name_is_not_read(hub, tmp_path):
    write(tmp_path / "org/tales/train.jsonl", json_lines(["local"]))
    assert read("hf:org/tales") == TEXTS


def test_splits_at_a_pinned_revision(hub):
    assert read("hf:org/tales") == TEXTS
    assert read("hf:org/tales:default:test") == ["unseen"]
    assert corpus_of("hf:org/tales::test").specs == [f"hf:org/tales@{COMMIT}::test"]
    with pytest.raises(InputError, match=r'no split "dev" \(found: train, test\)'):
        read("hf:org/tales::dev")


@pytest.mark.parametrize("limit", [None, 10**6])
def test_text_files_give_the_same_documents_as_local_ones(hub, limit):
    book = "One line,\nand another.\n\nA second paragraph.\n"
    hub.repositories["org/books"] = {"a.txt": book.encode(), "b.txt": b"The end.\r\n"}
    assert read("hf:org/books", max_bytes=limit) == [book, "The end.\n"]


@pytest.mark.parametrize(("large_from", "is_limited"), [(100_000, True), (10**7, False)])
def test_a_timed_run_fetches_only_the_start_of_a_large_set(
    hub, exp, monkeypatch, large_from, is_limited
):
    monkeypatch.setattr("lmp.planning.time_budget._SLOWLY_READ_BYTES", large_from)
    monkeypatch.setattr("lmp.planning.time_budget._LEAST_SAMPLE_BYTES", 30_000)
    monkeypatch.setattr("lmp.planning.time_budget._SAMPLED_BYTES_PER_TOKEN", 1e-6)
    texts = [f"Tale number {n} is as long as tale {n * n}." for n in range(5000)]
    shards = {f"train-{n}.jsonl": json_lines(texts[n::5]).encode() for n in range(5)}
    hub.repositories["org/large"] = shards
    run("train", "hf:org/large", "--time=20s", "--dry-run")
    assert {*hub.downloads} & {*shards} == ({"train-0.jsonl"} if is_limited else {*shards})


def test_an_archive_is_left_to_the_library(hub):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("tales.jsonl", json_lines(TEXTS))
    hub.repositories["org/packed"] = {"train.zip": content.getvalue()}
    assert read("hf:org/packed") == TEXTS


def test_prepare_reads_from_the_hub_and_goes_on_after_a_failed_download(hub, monkeypatch):
    @contextmanager
    def executor(workers, scratch):
        """Pass the tasks as to a worker, but run them here, where the clients know the mock."""
        yield lambda tasks: (pickle.loads(pickle.dumps(task))() for task in tasks)

    monkeypatch.setitem(executors.EXECUTORS, "local", executor)
    shards = {f"train-{n}.jsonl": json_lines([text]).encode() for n, text in enumerate(TEXTS)}
    hub.repositories["org/shards"], hub.failing = shards, {"train-1.jsonl"}
    hub.repositories["org/packed"] = {"train.zip": zipped({"a.jsonl": json_lines(["packed"])})}
    hub.repositories["org/plain"] = {"train.txt": b"plain"}
    specs = "hf:org/shards", "hf:org/packed", "hf:org/plain"
    assert "train-1.jsonl failed" in run("prepare", *specs, "--out", "out", status=1).stderr
    hub.failing, hub.downloads = set(), []
    assert prepare(*specs)["dropped"] == {}
    assert "train-0.jsonl" not in hub.downloads
    assert sorted(row["text"] for row in kept()) == sorted([*TEXTS, "packed", "plain"])


def test_a_missing_configuration_lists_the_choices(hub):
    hub.repositories["org/tales"]["README.md"] = CONFIGS
    for spec in ("hf:org/tales", "hf:org/tales:medium"):
        with pytest.raises(InputError, match=r"\(short, long\), as in hf:org/tales:short"):
            read(spec)
    assert read("hf:org/tales:short") == ["unseen"]


def test_validation_text_is_capped_too(hub):
    dataset = text_dataset(train=["hf:org/tales::test"], valid=["hf:org/tales"], max_bytes=50)
    assert list(dataset.valid[0].documents()) == TEXTS[:2]


def test_tags_get_the_names_of_the_features(hub):
    row = json.dumps({"tokens": ["Ada", "Byron", "left"], "ner_tags": [1, 2, 0]}).encode()
    hub.repositories["org/names"] = {"README.md": FEATURES, "train.jsonl": row}
    found = examples(dataset_of("tag", "hf:org/names"))
    assert found == [(["Ada", "Byron", "left"], ["B-PER", "I-PER", "O"])]


def test_a_download_resumes_at_the_shard_that_failed_and_then_works_offline(hub, monkeypatch):
    shards = {f"train-{n}.jsonl": json_lines([text]).encode() for n, text in enumerate(TEXTS)}
    hub.repositories["org/shards"], hub.failing = shards, {"train-4.jsonl"}
    with pytest.raises(RunError, match=r"train-4\.jsonl failed.*same command again"):
        corpus_of("hf:org/shards").describe()
    hub.failing, hub.downloads = set(), []
    assert list(corpus_of("hf:org/shards").documents()) == TEXTS
    assert hub.downloads == ["train-4.jsonl"]
    go_offline(monkeypatch)
    assert list(corpus_of("hf:org/shards").documents()) == TEXTS
    assert read("hf:org/shards") == TEXTS


@pytest.mark.parametrize(
    ("spec", "problem"), [("hf:org/missing", "Could not open"), ("hf:../up", "not of the form")]
)
def test_errors_are_messages(hub, spec, problem):
    with pytest.raises(InputError, match=problem):
        read(spec)


@pytest.fixture
def sharded(hub):
    import numpy as np
    from safetensors.numpy import save

    shards = {name: f"model-{name}.safetensors" for name in "ab"}
    files = {file: save({name: np.ones(2, np.float32)}) for name, file in shards.items()}
    index = json.dumps({"weight_map": shards}).encode()
    hub.repositories["org/model"] = files | {"config.json": b"{}"}
    hub.repositories["org/model"]["model.safetensors.index.json"] = index
    return "hf:org/model"


def test_a_sharded_model_opens_offline_after_a_download(sharded, monkeypatch):
    huggingface_hub.snapshot_download("org/model")
    go_offline(monkeypatch)
    files = open_files(sharded)
    assert (files.find("tokenizer_config.json"), set(Weights(files).names)) == (None, {"a", "b"})


def test_a_file_is_not_taken_for_absent_when_the_network_fails(sharded, hub, monkeypatch):
    files, hub.failing = open_files(sharded), {"model.safetensors.index.json"}
    with pytest.raises(InputError, match="502"):
        Weights(files)
    go_offline(monkeypatch)
    with pytest.raises(InputError, match=r"Could not fetch tokenizer_config\.json"):
        files.find("tokenizer_config.json")


def test_a_mirror_need_not_explain_a_missing_file(sharded, hub):
    hub.explains_errors = False
    assert set(Weights(open_files(sharded)).names) == {"a", "b"}


def test_a_gated_model_asks_for_its_licence_to_be_accepted(sharded, hub):
    hub.gated = {"org/model"}
    with pytest.raises(InputError, match="Accept its licence"):
        open_files(sharded)


@pytest.fixture
def logged_in(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    publish(tmp_path / "base", "llama", byte_level_tokenizer())
    hub.repositories["org/base"] = files_in(tmp_path / "base")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def push(source, name, *more, status=0):
    return run("export", source, "--format=hf", "--push", name, *more, status=status).output


@pytest.mark.usefixtures("logged_in", "exp")
def test_a_model_is_pushed_privately_and_names_its_base(hub, text, tmp_path):
    briefly = "--steps=1", "--set=train.kernels=false"
    run("train", text, "--init-from=hf:org/base", "--name=first", *briefly)
    run("train", text, "--init-from=first", "--name=second", *briefly)
    assert f"{hub.url}/org/mine" in push("second", "org/mine", "--out=kept")
    assert (hub.private, hub.repositories["org/mine"]) == (
        {"org/mine"},
        files_in(tmp_path / "kept"),
    )
    card = huggingface_hub.ModelCard.load(tmp_path / "kept" / "README.md")
    assert (card.data.base_model, "'org/mine'" in card.text) == ("org/base", True)


@pytest.mark.usefixtures("logged_in")
def test_a_push_leaves_this_model_and_the_files_that_are_no_models(hub, tmp_path):
    stale = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja", "tokenizer.model"]
    stale += ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "old[1].gguf"]
    stale += ["pytorch_model.bin", "adapter_config.json", "special_tokens_map.json"]
    stale += ["generator/config.json", "generator/model.safetensors", "onnx/model.onnx"]
    others = ["LICENSE", ".gitattributes", "results.json", "figures/loss.png", "v1/config.json"]
    hub.repositories["org/old"] = dict.fromkeys([*stale, *others, "config.json"], b"earlier")
    hub.private.add("org/old")
    assert "chat_template.jinja" in push("./base", "org/old", "--out=kept")
    expected = files_in(tmp_path / "kept") | dict.fromkeys(others, b"earlier")
    assert hub.repositories["org/old"] == expected


@pytest.mark.usefixtures("logged_in")
def test_nothing_becomes_public_or_a_stray_folder_unless_asked(hub, tmp_path, monkeypatch):
    before = dict(hub.repositories)
    assert "exists and is public" in push("./base", "org/base", status=2)
    assert "ORG/NAME" in push("./base", "hf:org/new", status=2)
    assert "--push me/x" in run("export", "./base", "--format=hf", "--out=hf:me/x", status=2).stderr
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "hf_other")
        assert "hf auth login" in push("./base", "org/new", status=2)
    assert hub.repositories == before
    push("./base", "org/new", "--public")
    assert ("model.safetensors" in hub.repositories["org/new"], hub.private) == (True, set())
    assert {path.name for path in tmp_path.iterdir()} <= {"base", "hub"}
