"""The model from its formulas, in float64 NumPy, a head at a time and with no cache."""

from functools import partial

import numpy as np
from scipy.special import expit, log_softmax, ndtr, softmax


def logits(
    config, parameters, ids, maps=None, source=None, sees=None, own_layer=None, outputs=None
):
    """Each head's attention weights are appended to `maps`. `source` is what an encoder reads.

    `sees(query, key)` is a rule for self-attention. `own_layer(x, its_parameters)` takes the
    feed-forward layer's place. Each layer's name and result are appended to `outputs`.
    """
    p = {name: np.asarray(value, np.float64) for name, value in parameters.items()}
    size = config.head_size or config.width // config.heads

    def noted(name, x):
        if outputs is not None:
            outputs.append((name, x))
        return x

    def linear(x, name):
        return x @ p[f"{name}.kernel"] + p.get(f"{name}.bias", 0)

    def norm(x, name, kind=config.norm):
        x = x - x.mean(-1, keepdims=True) if kind == "layer" else x
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps)
        return x * p[f"{name}.scale"] + p.get(f"{name}.bias", 0)

    def rotary(x):
        n = int(size * config.rotary_fraction)
        turns = np.outer(range(len(x)), config.rope_theta ** (-np.arange(0, n, 2) / n))
        z = (x[:, : n // 2] + 1j * x[:, n // 2 : n]) * np.exp(1j * turns)
        return np.hstack([z.real, z.imag, x[:, n:]])

    def sinusoids(time, count):
        angles = np.outer(range(time), 10_000.0 ** (-np.arange(0, count, 2) / count))
        return np.dstack([np.sin(angles), np.cos(angles)]).reshape(time, -1)[:, :count]

    def scores(q, k, name, group):
        own = {key.rsplit(".")[-1]: p[key][group] for key in p if key.startswith(name)}
        if config.similarity == "scaled_dot":
            return q @ k.T / np.sqrt(size)
        formula = {
            "dot": lambda q, k: q @ k,
            "general": lambda q, k: q @ own["bilinear"] @ k,
            "additive": lambda q, k: own["v"] @ np.tanh(own["w"] @ q + own["u"] @ k),
            "gaussian": lambda q, k: -np.sum((q - k) ** 2) / (2 * np.sqrt(size)),
        }[config.similarity]
        return np.array([[formula(query, key) for key in k] for query in q])

    def attention(x, name, keys=None, causal=True):
        outputs = []
        for head in range(config.heads):
            group = head * (config.kv_heads or config.heads) // config.heads
            q, k, v = (
                linear(x if keys is None or part == "query" else keys, f"{name}.{part}")[
                    :, n * size : (n + 1) * size
                ]
                for part, n in (("query", head), ("key", group), ("value", group))
            )
            if config.value_embeddings:
                own = p["values.embedding"][list(ids), group * size : (group + 1) * size]
                v = v + p[f"{name}.value_gain"][group] * own
            if config.qk_norm:
                q, k = norm(q, f"{name}.query_norm", "rms"), norm(k, f"{name}.key_norm", "rms")
            if config.positions == "rotary":
                q, k = rotary(q), rotary(k)
            hidden = np.triu(np.full((len(q), len(k)), -np.inf if causal else 0.0), 1)
            if sees and keys is None:
                allowed = [[sees(i, j) for j in range(len(k))] for i in range(len(q))]
                hidden = np.where(allowed, hidden, -np.inf)
            weights = softmax(scores(q, k, f"{name}.similarity.", group) + hidden, axis=1)
            outputs.append(weights @ v)
            if maps is not None:
                maps.append(weights)
        return linear(np.hstack(outputs), f"{name}.output")

    def feed_forward(x, name):
        if own_layer:
            own = {key.removeprefix(f"{name}."): p[key] for key in p if key.startswith(f"{name}.")}
            return own_layer(x, own)
        up = linear(x, f"{name}.up")
        if config.activation == "swiglu":
            gate = linear(x, f"{name}.gate")
            return linear(gate * expit(gate) * up, f"{name}.down")
        if config.activation == "relu":
            return linear(np.maximum(up, 0), f"{name}.down")
        if config.activation in ("silu", "gelu_erf"):
            return linear(up * (expit if config.activation == "silu" else ndtr)(up), f"{name}.down")
        gelu = up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3)))
        return linear(gelu, f"{name}.down")

    def stack(ids, prefix, layers, sublayers):
        x, time = p["tokens.embedding"][list(ids)], len(ids)
        if config.embedding_norm:
            x = norm(x, "embedding_norm", "rms")
        if config.scale_embeddings:
            x = x * np.sqrt(x.shape[1])
        if config.positions == "learned":
            x = x + p["positions.embedding"][:time]
        if config.positions == "sinusoidal":
            x = x + sinusoids(time, config.width)
        if config.positions == "sinusoidal_concat":
            x = np.hstack([x, sinusoids(time, config.width // 4)])
        noted("embedding", x)
        for block in (f"{prefix}blocks.{n}" for n in range(layers)):
            before = x
            for name, layer in sublayers.items():
                its_norm = f"{block}.cross.norm" if "cross" in name else f"{block}.{name}_norm"
                full = f"{block}.{name}"
                if config.norm_position == "pre":
                    read = norm(before if config.parallel_block else x, its_norm)
                    x = x + noted(full, layer(read, full))
                else:
                    x = norm(x + noted(full, layer(x, full)), its_norm)
        x = norm(x, f"{prefix}final_norm") if config.norm_position == "pre" else x
        return noted(f"{prefix}final_norm", x)

    sublayers = {"attention": attention}
    if source is not None:
        unmasked = {"attention": partial(attention, causal=False), "feed_forward": feed_forward}
        encoded = stack(source, "encoder.", config.encoder_layers, unmasked)
        sublayers["cross.attention"] = partial(attention, keys=encoded, causal=False)
    x = stack(ids, "", config.layers, sublayers | {"feed_forward": feed_forward})
    table = p["tokens.embedding" if config.tied_head else "head.embedding"]
    return x[:, : table.shape[1]] @ table.T + p.get("head_bias", 0)


def logprobs(config, parameters, ids, source=None, **parts):
    """Of each id after the first."""
    table = log_softmax(logits(config, parameters, ids[:-1], source=source, **parts), axis=1)
    return table[range(len(table)), list(ids[1:])]


def translation(config, parameters, source, count, end=256):
    """Greedy, of a source with no end token yet."""
    made = [end if config.start_id is None else config.start_id]
    while len(made) <= count:
        token = int(logits(config, parameters, made, source=[*source, end])[-1].argmax())
        if token == end:
            break
        made.append(token)
    return made[1:]


def greedy(config, parameters, prompt, count, end_of_text=256, **parts):
    window, made = list(prompt), []
    while len(made) < count:
        if len(window) > config.context:
            window = window[-(config.context // 2) :]
        token = int(logits(config, parameters, window, **parts)[-1, : end_of_text + 1].argmax())
        if token == end_of_text:
            break
        window.append(token)
        made.append(token)
    return made
