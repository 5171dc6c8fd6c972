"""Fine-tune SmolLM2-135M-Instruct by search, on a score with no gradient.

Asked for the larger of two numbers of two digits, the model scores a point if its likeliest next token is
that number's first digit. The held-out prompts are of other pairs. The model, of 270 MB, is downloaded from
Hugging Face, and its code here knows nothing of the search.
"""

import argparse
import functools
import json
import resource
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from measure import machine
from safetensors.flax import load_file
from tokenizers import Tokenizer

from ffbjax import search

download = functools.partial(hf_hub_download, "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT = "max({}, {}) = "
HELD_OUT = 512


def load() -> tuple[dict[str, Any], dict[str, Any]]:
    """The configuration, and the weights in float32 with the layers stacked."""
    config, saved = (
        json.loads(Path(download("config.json")).read_text()),
        load_file(download("model.safetensors")),
    )
    names = [name.removeprefix("model.layers.0.") for name in saved if name.startswith("model.layers.0.")]
    layers = {
        name.split(".")[-2]: np.stack(
            [saved[f"model.layers.{i}.{name}"] for i in range(config["num_hidden_layers"])]
        )
        for name in names
    }
    params = {
        "embedding": saved["model.embed_tokens.weight"],
        "norm": saved["model.norm.weight"],
        "layers": layers,
    }
    return config, jax.tree.map(lambda w: jnp.asarray(w, jnp.float32), params)


def next_logits(config: dict[str, Any], params: dict[str, Any], tokens: Array) -> Array:
    """The Llama architecture, with the embedding tied to the output."""
    size = config["hidden_size"] // config["num_attention_heads"]
    angles = np.arange(tokens.shape[1])[:, None, None] * config["rope_theta"] ** -np.arange(0, 1, 2 / size)
    cos, sin = np.float32([np.cos(angles), np.sin(angles)])

    def normalised(x: Array, gain: Array) -> Array:
        return gain * x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"])

    def with_positions(x: Array) -> Array:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def layer(x: Array, w: dict[str, Array]) -> tuple[Array, None]:
        h = normalised(x, w["input_layernorm"])
        q, k, v = ((h @ w[f"{name}_proj"].T).reshape(*x.shape[:2], -1, size) for name in "qkv")
        heads = jax.nn.dot_product_attention(with_positions(q), with_positions(k), v, is_causal=True)
        x += heads.reshape(x.shape) @ w["o_proj"].T
        h = normalised(x, w["post_attention_layernorm"])
        return x + (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T, None

    x, _ = jax.lax.scan(layer, params["embedding"][tokens], params["layers"])
    return normalised(x[:, -1], params["norm"]) @ params["embedding"].T


def prompts() -> tuple[Array, Array]:
    """Every pair whose first digits differ, shuffled, and the right next tokens."""
    tokenizer = Tokenizer.from_file(download("tokenizer.json")).compile()
    pairs = np.random.default_rng(0).permutation(
        [(a, b) for a in range(10, 100) for b in range(10, a - a % 10)]
    )
    texts = [PROMPT.format(*pair[:: (-1) ** index]) + str(pair[0] // 10) for index, pair in enumerate(pairs)]
    tokens = jnp.array([tokenizer.encode(text).ids for text in texts])
    return tokens[:, :-1], tokens[:, -1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--population", type=int, default=64)
    parser.add_argument("--batch", type=int, default=4, help="prompts a generation")
    parser.add_argument("--generations", type=int, default=80)
    options = parser.parse_args()
    (config, params), (tokens, answers) = load(), prompts()

    @jax.jit
    def wrong(params: Any, rows: Array) -> Array:
        return jnp.mean(next_logits(config, params, tokens[rows]).argmax(-1) != answers[rows])

    def loss(params: Any, key: Array) -> Array:
        return wrong(params, jax.random.randint(key, (options.batch,), HELD_OUT, len(tokens)))

    def right(params: Any) -> str:
        return f"{1 - np.mean([wrong(params, rows) for rows in np.arange(HELD_OUT).reshape(-1, 64)]):.1%}"

    def watch(result: search.Result) -> None:
        times.append(time.perf_counter())
        _, sigma, step, losses = result.info
        print(
            f"{result.generations}: σ {sigma:.1e}, step {step:.1e}, children wrong {losses.mean():.2f}",
            flush=True,
        )

    print(f"{machine()}\nformed: {search.formed_leaves(loss, params, noisy=True)}")
    print(f"prompts of {tokens.shape[1]} tokens; held out and right, before: {right(params)}", flush=True)
    times: list[float] = []
    result = search.minimize(
        loss,
        params,
        key=jax.random.key(0),
        noisy=True,
        generations=options.generations,
        strategy=search.Mirrored(population=options.population),
        callback=watch,
        every=1,
    )
    peak, size = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        sum(x.nbytes for x in jax.tree.leaves(params)),
    )
    print(f"held out and right, after: {right(result.params)}")
    print(f"{np.median(np.diff(times)):.1f} s a generation")
    print(f"the process peaked at {peak / 1e9:.1f} GB, or {peak / size:.1f} copies of the parameters")


if __name__ == "__main__":
    main()
