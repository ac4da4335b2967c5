"""Models to export and import, awkward texts, and llama.cpp's programs."""

import json
import os
import shutil
import struct
import subprocess

import pytest
import tokenizers
import torch
import transformers

import lmp
from tests.support import prose

AWKWARD = [
    "",
    " ",
    "The cat sees the moon.",
    "\ttabs\t\tand\r\nline\n\n\nends\n",
    "  runs   of      spaces    ",
    "ﬁ ﬃ Ａｂ１ e\u0301 é 🎉 👩\u200d🔬 ᚠᛇᚻ ΟΔΟΣ ΣΑΣ. İ",
    "<unk> <s></s> <pad> [MASK] a</s>b <0x41> <|end|>",
    "\x1b[0m \x7f \u00a0\u2028\u0085\ufeff 1234567890",
]
WITH_SPACE_MARK = ["▁", "a▁b ▁▁ the▁"]
# Of the eight frequencies of a small head, this keeps one, blends one and slows the rest.
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 32}
LLAMA3_ROPE |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def logits(source, ids):
    network = lmp.load(source, device="cpu")._network
    return network.logits(network(ids))


def random_ids(vocab_size, length):
    return torch.randint(vocab_size, (2, length), generator=torch.Generator().manual_seed(0))


def byte_level_tokenizer():
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator([prose(200)], 320, show_progress=False, special_tokens=["<|end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(made.to_str()), eos_token="<|end|>"
    )


def qwen_tokenizer():
    model = json.loads(byte_level_tokenizer().backend_tokenizer.to_str())["model"]
    return transformers.Qwen2Tokenizer(model["vocab"], [tuple(pair) for pair in model["merges"]])


def llama2_tokenizer():
    """With byte fallback, a marked space before the text, and a start token of its own."""
    made = tokenizers.SentencePieceBPETokenizer()
    made.train_from_iterator([prose(200).replace("\n", " ")], 100, show_progress=False)
    model = json.loads(made.to_str())["model"]
    names = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{b:02X}>" for b in range(256)),
        *list(model["vocab"])[1:],
    ]
    return transformers.LlamaTokenizer(
        vocab={name: token for token, name in enumerate(names)},
        merges=[tuple(pair) for pair in model["merges"]],
        add_bos_token=True,
    )


def publish(folder, family, tokenizer, spare_rows=0, shard_size="1GB", **changes):
    """Save a model as transformers makes it, with no weight at a value that could hide a fault."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer) + spare_rows,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **{key: value for key, value in (sizes | changes).items() if value is not None},
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for value in model.parameters():
        value.normal_(1 if value.ndim == 1 else 0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
    return model.eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def llama_cpp(program, *arguments):
    found = shutil.which(program, path=os.environ.get("LLAMA_CPP_BIN"))
    if not found:
        pytest.skip("llama.cpp is neither on PATH nor in LLAMA_CPP_BIN")
    command = [found, *map(str, arguments)]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout


def llama_cpp_ids(model, text):
    prompt = model.with_name("prompt.txt")
    prompt.write_bytes(text.encode())
    options = "--ids", "--no-escape", "--no-parse-special"
    return json.loads(llama_cpp("llama-tokenize", "-m", model, "-f", prompt, *options))


def llama_cpp_greedy(model, prompt, tokens):
    """The ids that it writes, from its session file: on a busy machine it drops printed text."""
    session = model.with_name("session.bin")
    session.unlink(missing_ok=True)
    # Its cache is 16-bit unless told otherwise, and the last token is never in it.
    options = "--temp 0 -no-cnv -ctk f32 -ctv f32 -fa off -t 1 --no-warmup --prompt-cache-all"
    request = "-m", model, "-p", prompt, "-n", tokens + 1, "--prompt-cache", session
    llama_cpp("llama-completion", *request, *options.split())
    _magic, _version, count = struct.unpack_from("3I", saved := session.read_bytes())
    ids = struct.unpack_from(f"{count}i", saved, offset=12)
    return list(ids[len(llama_cpp_ids(model, prompt)) :][:tokens])
