"""Write a run's adapters as a folder that PEFT loads."""

import json
from pathlib import Path

from torch import Tensor

from lmp.experiment.stored import StoredModel
from lmp.interop.format import Format
from lmp.models import lora
from lmp.tasks.spec import outline
from lmp.tensorfile import Tensors, write_tensors

BASE = "base"
"""If the frozen weights are not those of a model on the Hub, this subfolder has them."""
_PREFIX = "base_model.model."


def write(stored: StoredModel, base: Format, folder: Path, dtype: str) -> None:
    """`base` is the format of the model without its adapters."""
    settings, rank = stored.settings.lora, stored.settings.lora.rank
    network = outline(stored.settings, stored.tokenizer.vocab_size)
    layers, frozen = lora.adapted_layers(network), network.frozen()
    tensors: dict[str, Tensor] = {}
    targets, heads, done = list[str](), set[str](), dict[str, int]()

    def fetch(path: str) -> Tensor:
        name = network.stored_name(path)
        return stored.fetch(name, network.declarations[name].size)

    for part in base.parts():
        module = part.theirs.rpartition(".")[0]
        if part.ours in layers:
            path, number = layers[part.ours][0], done.get(part.ours, 0)
            done[part.ours] = number + 1
            down = fetch(f"{path}.lora_a")[number * rank :][:rank]
            tensors[f"{_PREFIX}{module}.lora_A.weight"] = down
            tensors[f"{_PREFIX}{module}.lora_B.weight"] = fetch(f"{path}.lora_b")[part.rows]
            targets.append(module)
        elif part.ours not in frozen:
            tensors[_PREFIX + part.theirs] = stored.fetch(part.ours, part.whole)[part.rows]
            heads.add(module)
    name, revision = _on_the_hub(stored)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if base.pipeline == "text-generation" else None,
        "base_model_name_or_path": name,
        "revision": revision,
        "r": rank,
        "lora_alpha": settings.alpha,
        "target_modules": targets,
        "modules_to_save": sorted(heads) or None,
        "fan_in_fan_out": base.is_transposed(),
        "inference_mode": True,
    }
    folder.mkdir()
    base.write_files(folder, without=["config.json"])
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    write_tensors(folder / "adapter_model.safetensors", Tensors.of(tensors), {"format": "pt"})
    if name is None or settings.rounded:
        base.write(folder / BASE, dtype)


def usage(stored: StoredModel, base: Format, path: str) -> str:
    name, revision = (None, None) if stored.settings.lora.rounded else _on_the_hub(stored)
    source = f"{name!r}, revision={revision!r}" if name else repr(f"{path}/{BASE}")
    labels = getattr(stored.settings.task, "labels", None)
    source += f", num_labels={len(labels)}" if labels and name else ""
    return (
        f"from peft import PeftModel\nfrom transformers import {base.stock_class()}\n\n"
        f"base = {base.stock_class()}.from_pretrained({source})\n"
        f"model = PeftModel.from_pretrained(base, {path!r})"
    )


def _on_the_hub(stored: StoredModel) -> tuple[str | None, str | None]:
    source = stored.settings.lora.base or ""
    name, _, revision = source.removeprefix("hf:").partition("@")
    return (name, revision) if source.startswith("hf:") else (None, None)
