"""The README.md of an adapter or model: the Hub's metadata, and code that loads this very folder."""

from lorakit.adapter.manifest import Manifest
from lorakit.data.answers import AnswerConfig
from lorakit.data.records import Message
from lorakit.data.template import ChatTemplate
from lorakit.recipe_file import dump_yaml
from lorakit.system.file_names import ANSWER_FILES


def model_card(manifest: Manifest, template: ChatTemplate, *, is_adapter: bool) -> str:
    """Users' text appears only as string literals in code blocks, so it can never become markup."""
    base, relation = manifest.base, "adapter" if is_adapter else "finetune"
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["lorakit", "lora"] if is_adapter else ["lorakit"],
        **({"base_model": base.name, "base_model_relation": relation} if base and base.revision else {}),
    }
    parts = [
        f"---\n{dump_yaml(metadata)}---",
        f"# A {'LoRA adapter' if is_adapter else 'model'} made with lorakit",
        f"It takes prompts in the format `{manifest.template.format}`. It loads without lorakit:",
        _code(_usage(template, manifest.answers, is_adapter)),
    ]
    if file := ANSWER_FILES.get(manifest.answers.kind):
        what = manifest.answers if manifest.answers.labels else "JSON that meets the schema"
        parts.append(
            f"Its answer is {what} in `{file}`. lorakit holds it to that, and the code above does not."
        )
    if perplexity := manifest.run.get("result", {}).get("perplexity"):
        parts.insert(2, f"Its held-out perplexity is {perplexity:.2f}.")
    if made := [
        f"{key} = {_literal(source)}" for key, source in manifest.template.row_keys.items() if "{" in source
    ]:
        parts += ["In training, these Jinja templates made the messages from a row:", _code("\n".join(made))]
    if is_adapter and base and manifest.template.tokens:
        parts += [
            "It has tokens of its own. To put it on a base that you load yourself, make room for them first:",
            _code(
                "from peft import PeftConfig, PeftModel\nfrom transformers import AutoModelForCausalLM\n\n"
                "name = PeftConfig.from_pretrained(folder).base_model_name_or_path\n"
                "base = AutoModelForCausalLM.from_pretrained(name)\n"
                "rows = max(len(tokenizer), base.config.get_text_config().vocab_size)\n"
                "base.resize_token_embeddings(rows)\n"
                "model = PeftModel.from_pretrained(base, folder)"
            ),
        ]
    return "\n\n".join(parts) + "\n"


def _usage(template: ChatTemplate, answers: AnswerConfig, is_adapter: bool) -> str:
    library, loader = (
        ("peft", "AutoPeftModelForCausalLM") if is_adapter else ("transformers", "AutoModelForCausalLM")
    )
    tokens = template.config.tokens if template.config.format == "text" else ()
    prompt = _literal(tokens[0] if tokens else "Hello")
    messages = ""
    if template.config.takes_messages:
        turns = [message[:2] for message in template.with_defaults([Message("user", "Hello")])]
        lines = "".join(f'    {{"role": "{role}", "content": {_literal(text)}}},\n' for role, text in turns)
        messages = f"messages = [\n{lines}]\n"
        prompt = "tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)"
    elif template.starts_with_token:
        prompt = f"(tokenizer.bos_token or tokenizer.eos_token) + {prompt}"
    settings = "".join(f"{key}={value}, " for key, value in answers.for_transformers.items())
    return (
        f"from {library} import {loader}\nfrom transformers import AutoTokenizer, GenerationConfig\n\n"
        'folder = "."  # This folder, or its Hub id.\n'
        f"model = {loader}.from_pretrained(folder)\n"
        "tokenizer = AutoTokenizer.from_pretrained(folder)\n\n"
        f"{messages}prompt = {prompt}\n"
        'inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")\n'
        f"stops = {list(dict.fromkeys(template.stop_ids))}  # The tokens that it was trained to end with.\n"
        f"settings = GenerationConfig({settings}eos_token_id=stops, pad_token_id=stops[0])\n"
        "model.generation_config = settings  # In place of the base's own.\n"
        "output = model.generate(**inputs)\n"
        "print(tokenizer.decode(output[0]))"
    )


def _literal(text: str) -> str:
    """A Python literal on one line, with no backtick to end the code block and no control character."""
    return repr(text).replace("`", "\\x60")


def _code(source: str) -> str:
    return f"```python\n{source}\n```"
