"""Checks `tilewright serve` with the official `openai` client, on a free loopback port.

openai_client.py BINARY
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import openai
import pydantic
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

CHAT, EMBED = "HuggingFaceTB/SmolLM2-135M-Instruct", "Xenova/all-MiniLM-L6-v2"
QUESTION = "What is the capital of France?"
# SmolLM2's own template has no tools.
TEMPLATE = """{% if tools %}<|im_start|>system
You can call {{ tools | tojson }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    size: Literal["small", "large"]


@contextmanager
def serving(*arguments: Any) -> Iterator[Any]:
    key, command = secrets.token_hex(), [sys.argv[1], "serve", *arguments, "--port", "0", "--json"]
    environment = {**os.environ, "TILEWRIGHT_API_KEY": key, "TILEWRIGHT_LOG": "trace"}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log) as server,
    ):
        try:
            assert server.stdout
            url = json.loads(server.stdout.readline())["url"]
            yield openai.OpenAI(
                base_url=url, api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
            )
        finally:
            server.terminate()
        assert server.wait() == 0
        log.seek(0)
        text = log.read().decode()
        assert "/v1/chat/completions" in text and "France" not in text and key not in text


def command(*arguments: Any) -> Any:
    return json.loads(subprocess.run([sys.argv[1], *arguments, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def check_chat(client: Any, folder: Path) -> None:
    want = command(
        "generate", folder, "--prompt", QUESTION, "--max-tokens", "12", "--temperature", "0", "--precision", "f32"
    )
    ask = {"model": "smol", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 12}
    whole = client.chat.completions.create(**ask, logprobs=True, top_logprobs=2)
    assert whole.choices[0].message.content == want["text"] and "Paris" in want["text"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        len(want["prompt_ids"]),
        len(want["token_ids"]),
    )
    entries = whole.choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == want["text"]
    for got in ([entry.logprob for entry in entries], [entry.top_logprobs[0].logprob for entry in entries]):
        assert np.allclose(got, want["logprobs"][: len(entries)], atol=1e-3)

    def streamed(_: int) -> Any:
        parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
        with client.chat.completions.stream(
            **ask | {"messages": parts}, stream_options={"include_usage": True}
        ) as stream:
            final = stream.until_done().current_completion_snapshot
        return final.choices[0].message.content, final.usage

    assert list(ThreadPoolExecutor(4).map(streamed, range(4))) == [(want["text"], whole.usage)] * 4
    raw = client.completions.create(
        model="smol", prompt=want["prompt_ids"], temperature=0, max_tokens=12, stop="Paris", logprobs=1
    )
    assert raw.choices[0].text == want["text"].split("Paris")[0] and raw.choices[0].logprobs.text_offset[0] == 0
    drawn = [
        client.completions.create(model="smol", prompt="Once", seed=3, n=2, max_tokens=8).choices for _ in range(2)
    ]
    assert drawn[0] == drawn[1] and drawn[0][0].text != drawn[0][1].text


def check_structure(client: Any) -> None:
    messages: list[Any] = [{"role": "user", "content": "Name a city in France, as JSON."}]
    ask = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 80}
    assert isinstance(client.chat.completions.parse(**ask, response_format=City).choices[0].message.parsed, City)
    tools = {"tools": [openai.pydantic_function_tool(City)], "tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**ask, **tools) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls" and isinstance(
        choice.message.tool_calls[0].function.parsed_arguments, City
    )
    message = client.chat.completions.create(**ask, **tools).choices[0].message
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "It is sunny."}]
    assert client.chat.completions.create(**ask | {"max_tokens": 4}, tools=tools["tools"]).choices[0].message.content


def check_the_rest(client: Any) -> None:
    assert [model.id for model in client.models.list()] == ["smol", EMBED] and client.models.retrieve(EMBED).id == EMBED
    want = command("embed", EMBED, "--text", QUESTION)["embedding"]
    for encoding in (openai.omit, "float"):
        vectors = client.embeddings.create(model=EMBED, input=["Hello", QUESTION], encoding_format=encoding).data
        assert np.allclose(vectors[1].embedding, want, atol=1e-5)
    with pytest.raises(openai.BadRequestError, check=lambda error: error.code == "context_length_exceeded"):
        client.embeddings.create(model=EMBED, input="word " * 1000)
    with pytest.raises(openai.BadRequestError, match="suffix"):
        client.completions.create(model="smol", prompt="a", suffix="b")
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def check_error_in_mid_stream(folder: Path) -> None:
    """Puts weights in the folder that always draw token 1000, whose own embedding is NaN."""
    config = json.loads((folder / "config.json").read_text())
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "head_dim": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    (folder / "config.json").write_text(
        json.dumps(config | sizes | {"num_hidden_layers": 1, "tie_word_embeddings": False})
    )
    table, head = (np.full([config["vocab_size"], 8], value, np.float32) for value in (1, 0))
    table[1000], head[1000] = np.nan, 9
    weights = {"model.embed_tokens": table, "lm_head": head}
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]:
        weights[f"model.layers.0.{name}_proj"] = np.zeros([8, 8], np.float32)
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        weights[f"model.{name}"] = np.ones(8, np.float32)
    (folder / "model.safetensors").unlink()
    save_file({f"{name}.weight": values for name, values in weights.items()}, folder / "model.safetensors")
    with serving(folder, "--name", "smol") as client:
        stream = client.chat.completions.create(model="smol", messages=[{"role": "user", "content": "Hi"}], stream=True)
        assert next(stream).choices[0].delta.content
        with pytest.raises(openai.APIError, match="not a number"):
            next(stream)


def main() -> None:
    source = Path(snapshot_download(CHAT, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"]))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in ["config.json", "tokenizer.json", "tokenizer_config.json"]:
            (folder / file).write_bytes((source / file).read_bytes())
        (folder / "model.safetensors").symlink_to(source / "model.safetensors")
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        with serving(folder, "--name", "smol", "--embed", EMBED, "--precision", "f32") as client:
            check_chat(client, folder)
            check_structure(client)
            check_the_rest(client)
        check_error_in_mid_stream(folder)
    print("the openai client agrees")


if __name__ == "__main__":
    main()
