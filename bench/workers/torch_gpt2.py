"""GPT-2 in plain PyTorch with flash attention: the GPU's peer, which needs no checkout."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY_TILE = 128


class GPT2(nn.Module):  # type: ignore[misc]
    """Its parameters have the names that GPT-2's have in Transformers."""

    def __init__(self, layers: int, width: int, heads: int, context: int, vocab_size: int):
        super().__init__()
        self.heads = heads
        self.vocab_size = vocab_size

        def block() -> nn.ModuleDict:
            attention = {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
            mlp = {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}
            return nn.ModuleDict(
                {
                    "attn": nn.ModuleDict(attention),
                    "mlp": nn.ModuleDict(mlp),
                    "ln_1": nn.LayerNorm(width),
                    "ln_2": nn.LayerNorm(width),
                }
            )

        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(vocab_size, width),
                "wpe": nn.Embedding(context, width),
                "h": nn.ModuleList(block() for _ in range(layers)),
                "ln_f": nn.LayerNorm(width),
            }
        )

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[None, Tensor]:
        """The loss comes second, as from nanoGPT's model."""
        parts = self.transformer
        x = parts.wte(inputs) + parts.wpe.weight[: inputs.shape[1]]
        for block in parts.h:
            joined = block.attn.c_attn(block.ln_1(x)).unflatten(-1, (3, self.heads, -1))
            q, k, v = joined.permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block.attn.c_proj(mixed.transpose(1, 2).flatten(2))
            hidden = functional.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh")
            x = x + block.mlp.c_proj(hidden)
        table = functional.pad(parts.wte.weight, (0, 0, 0, -self.vocab_size % VOCABULARY_TILE))
        logits = functional.linear(parts.ln_f(x), table).flatten(0, 1)
        is_padding = torch.arange(len(table), device=x.device) >= self.vocab_size
        logits = logits.masked_fill(is_padding, -torch.inf)
        return None, functional.cross_entropy(logits, targets.flatten())
