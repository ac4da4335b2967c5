"""Small published models with the kinds of template that people use."""

import json

import transformers

from tests.interop.support import byte_level_tokenizer, edit_json, llama2_tokenizer, publish

# The `generation` blocks are for transformers, which finds the replies by them. lmp does not.
CHATML = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\nBe kind.<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
    "{{ raise_exception('No system turns') }}{% elif m.role == 'user' %}"
    "{{ '[INST] ' + m.content | trim + ' [/INST]' }}{% else %}"
    "{% generation %}{{ ' ' + m.content | trim + eos_token }}{% endgeneration %}"
    "{% endif %}{% endfor %}"
)


def talk(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def write_talks(path, talks):
    path.write_text("".join(json.dumps({"messages": own}) + "\n" for own in talks))
    return path


def publish_chatml(folder, special=True):
    """As in Qwen's base models, the token that ends a turn is not the model's end token."""
    tokenizer = byte_level_tokenizer()
    names = "<|im_start|>", "<|im_end|>"
    tokenizer.add_tokens(
        [transformers.AddedToken(n, normalized=False, special=special) for n in names]
    )
    tokenizer.chat_template = CHATML
    publish(folder, "llama", tokenizer, max_position_embeddings=512)
    return folder


def publish_brackets(folder):
    """The template is in tokenizer_config.json, where older models have it."""
    publish(folder, "llama", llama2_tokenizer(), max_position_embeddings=512)
    edit_json(folder / "tokenizer_config.json", chat_template=BRACKETS)
    return folder
