"""The decoder from its formulas, in float64 NumPy, a head at a time and with no cache."""

import numpy as np
from scipy.special import expit, log_softmax, softmax


def logits(config, parameters, ids):
    p = {name: np.asarray(value, np.float64) for name, value in parameters.items()}
    time, size = len(ids), config.head_size or config.width // config.heads

    def linear(x, name):
        return x @ p[f"{name}.kernel"] + p.get(f"{name}.bias", 0)

    def norm(x, name, kind=config.norm):
        x = x - x.mean(-1, keepdims=True) if kind == "layer" else x
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps)
        return x * p[f"{name}.scale"] + p.get(f"{name}.bias", 0)

    def rotary(x):
        turns = np.outer(range(time), config.rope_theta ** (-np.arange(0, size, 2) / size))
        z = (x[:, : size // 2] + 1j * x[:, size // 2 :]) * np.exp(1j * turns)
        return np.hstack([z.real, z.imag])

    def attention(x, name):
        outputs = []
        for head in range(config.heads):
            group = head * (config.kv_heads or config.heads) // config.heads
            q, k, v = (
                linear(x, f"{name}.{part}")[:, n * size : (n + 1) * size]
                for part, n in (("query", head), ("key", group), ("value", group))
            )
            if config.qk_norm:
                q, k = norm(q, f"{name}.query_norm", "rms"), norm(k, f"{name}.key_norm", "rms")
            if config.positions == "rotary":
                q, k = rotary(q), rotary(k)
            future = np.triu(np.full((time, time), -np.inf), 1)
            outputs.append(softmax(q @ k.T / np.sqrt(size) + future, axis=1) @ v)
        return linear(np.hstack(outputs), f"{name}.output")

    def feed_forward(x, name):
        up = linear(x, f"{name}.up")
        if config.activation == "swiglu":
            gate = linear(x, f"{name}.gate")
            return linear(gate * expit(gate) * up, f"{name}.down")
        gelu = up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3)))
        return linear(gelu, f"{name}.down")

    x = p["tokens.embedding"][list(ids)]
    if config.positions == "learned":
        x = x + p["positions.embedding"][:time]
    for block in (f"blocks.{n}" for n in range(config.layers)):
        x = x + attention(norm(x, f"{block}.attention_norm"), f"{block}.attention")
        x = x + feed_forward(norm(x, f"{block}.feed_forward_norm"), f"{block}.feed_forward")
    return norm(x, "final_norm") @ p["tokens.embedding" if config.tied_head else "head.embedding"].T


def logprobs(config, parameters, ids):
    """Of each id after the first."""
    table = log_softmax(logits(config, parameters, ids[:-1]), axis=1)
    return table[range(len(table)), list(ids[1:])]


def greedy(config, parameters, prompt, count, end_of_text=256):
    window, made = list(prompt), []
    while len(made) < count:
        if len(window) > config.context:
            window = window[-(config.context // 2) :]
        token = int(logits(config, parameters, window)[-1, : end_of_text + 1].argmax())
        if token == end_of_text:
            break
        window.append(token)
        made.append(token)
    return made
