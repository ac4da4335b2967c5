"""Joey NMT's training rate, and its beam search with lmp's weights. Prints JSON.

Run by the Python of its own environment, on the folder that `benchmarks.probes translate` filled.
Its text is already cut into lmp's tokens, so it spends no time on that.
"""

import json
import logging
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from joeynmt.config import parse_global_args
from joeynmt.prediction import predict, prepare
from joeynmt.training import TrainManager

STEPS, LOG_EVERY, END_ID, CONTROL_IDS = 50, 10, 2, 5
# Sentences at a time in beam search. The best of these counts.
DECODING_BATCHES = (16, 64)


def configuration(folder: Path, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    vocab_size, width = weights["embedding"].shape
    (folder / "vocabulary.txt").write_text(
        "".join(f"t{n}\n" for n in range(CONTROL_IDS, vocab_size))
    )
    (folder / "joey").mkdir(exist_ok=True)
    side = {"level": "word", "voc_file": str(folder / "vocabulary.txt")}
    half = {
        "type": "transformer",
        "num_layers": sum(name.endswith("source_q.bias") for name in weights),
        "num_heads": 4,
        "hidden_size": width,
        "ff_size": len(weights["encoder.blocks.0.ffn_in.bias"]),
        "dropout": 0.1,
        "layer_norm": "pre",
        "activation": "relu",
        "embeddings": {"embedding_dim": width, "scale": True},
    }
    return {
        "name": "peer",
        "model_dir": str(folder / "joey"),
        "use_cuda": False,
        "data": {
            **{part: str(folder / part) for part in ("train", "dev")},
            "src": side | {"lang": "de"},
            "trg": side | {"lang": "en"},
        },
        "testing": {"beam_size": 4, "beam_alpha": 1.0, "eval_metrics": ["bleu"]},
        "training": {
            "batch_size": 2048,
            "batch_type": "token",
            "normalization": "tokens",
            "label_smoothing": 0.1,
            "learning_rate": 5e-4,
            "learning_rate_min": 0.0,
            "scheduling": "warmupinversesquareroot",
            "updates": STEPS,
            "logging_freq": LOG_EVERY,
        },
        "model": {"tied_embeddings": True, "tied_softmax": True, "encoder": half, "decoder": half},
    }


def training_rate(model: Any, train: Any, dev: Any, args: Any) -> float:
    """The median over stretches of steps, as for lmp."""
    manager = TrainManager(
        model=model,
        model_dir=args.model_dir,
        device=args.device,
        n_gpu=0,
        rank=0,
        autocast=args.autocast,
        seed=args.seed,
        train_args=args.train,
        dev_args=args.test,
    )
    rates = []

    def note(epoch: int, seconds: float, tokens_before: int, *_: Any) -> None:
        rates.append((manager.stats.total_tokens - tokens_before) / seconds)

    manager._log_scores, manager._save_checkpoint = note, lambda *_: None
    manager.train_and_validate(train, dev)
    return median(rates)


@torch.no_grad()
def load(model: Any, weights: dict[str, torch.Tensor]) -> None:
    def fill(module: Any, name: str, part: int = 0, parts: int = 1) -> None:
        for kind in ("weight", "bias"):
            getattr(module, kind).copy_(weights[f"{name}.{kind}"].chunk(parts)[part])

    for side, half in (("encoder", model.encoder), ("decoder", model.decoder)):
        fill(half.layer_norm, f"{side}.norm")
        for number, layer in enumerate(half.layers):
            ours, decodes = f"{side}.blocks.{number}", side == "decoder"
            own = layer.trg_trg_att if decodes else layer.src_src_att
            for part, module in enumerate((own.q_layer, own.k_layer, own.v_layer)):
                fill(module, f"{ours}.qkv", part, 3)
            fill(own.output_layer, f"{ours}.attention_out")
            fill(layer.x_layer_norm if decodes else layer.layer_norm, f"{ours}.attention_norm")
            fill(layer.feed_forward.layer_norm, f"{ours}.ffn_norm")
            fill(layer.feed_forward.pwff_layer[0], f"{ours}.ffn_in")
            fill(layer.feed_forward.pwff_layer[3], f"{ours}.ffn_out")
            if decodes:
                fill(layer.dec_layer_norm, f"{ours}.source_norm")
                fill(layer.src_trg_att.q_layer, f"{ours}.source_q")
                fill(layer.src_trg_att.k_layer, f"{ours}.source_kv", 0, 2)
                fill(layer.src_trg_att.v_layer, f"{ours}.source_kv", 1, 2)
                fill(layer.src_trg_att.output_layer, f"{ours}.source_out")
    # Its ids begin with <unk>, <pad>, <s> and </s>. lmp's </s> also starts a target.
    table = weights["embedding"]
    model.decoder.output_layer.weight = torch.nn.Parameter(
        torch.cat((table[[0, 3, 1, END_ID]], table[CONTROL_IDS:]))
    )
    model.trg_embed.lut.weight.copy_(
        torch.cat((table[[0, 3, END_ID, END_ID]], table[CONTROL_IDS:]))
    )


def main(folder: Path) -> dict[str, Any]:
    weights = torch.load(folder / "weights.pt")
    args = parse_global_args(configuration(folder, weights), rank=0, mode="train")
    model, train, dev, _ = prepare(args, rank=0, mode="train")
    training, rates = training_rate(model, train, dev, args), []
    load(model, weights)
    for batch_size in DECODING_BATCHES:
        began, search = (
            time.perf_counter(),
            args.test._replace(batch_size=batch_size, eval_metrics=[]),
        )
        lines = predict(model, dev, args.device, 0, args=search, autocast=args.autocast)[2]
        rates.append(len(lines) / (time.perf_counter() - began))
    return {"training": training, "rate": max(rates), "lines": lines}


if __name__ == "__main__":
    logging.disable(logging.INFO)
    print(json.dumps(main(Path(sys.argv[1]))))
