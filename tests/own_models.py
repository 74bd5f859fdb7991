"""Small models as researchers write them, which follow no library's conventions."""

import torch
from torch import nn

VOCABULARY, WIDTH = 30, 16


class Attention(nn.Module):
    """One head, computed in the open."""

    def __init__(self, causal):
        super().__init__()
        self.causal, self.qkv, self.out = (
            causal,
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, 2)
        scores = q @ k.mT / WIDTH**0.5
        if self.causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        return self.out(scores.softmax(2) @ v)


class Block(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.attention = Attention(causal)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class GPT(nn.Module):
    """Like nanoGPT, it takes no mask, and may give logits for the last token only."""

    def __init__(self, causal=True, last_only=False, depth=3, vocabulary=VOCABULARY):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(200, WIDTH)
        self.blocks = nn.ModuleList(Block(causal) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary)
        self.last_only = last_only

    def forward(self, idx, targets=None):
        x = self.tokens(idx) + self.positions(torch.arange(idx.shape[1], device=idx.device))
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        return self.head(x[:, [-1]] if self.last_only else x), None


class Looped(nn.Module):
    """One block that runs four times, and one norm that runs before each pass."""

    def __init__(self):
        super().__init__()
        self.tokens, self.block = nn.Embedding(VOCABULARY, WIDTH), Block()
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids)
        for _ in range(4):
            x = self.block(self.norm(x))
        return self.head(x)


class Encoder(nn.Module):
    """PyTorch's own layers, whose mask is true for padding. It classifies by `pool`."""

    def __init__(self, batch_first, pool="mean"):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=batch_first)
        self.tokens, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 2)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.batch_first, self.pool = batch_first, pool

    def forward(self, src, src_key_padding_mask=None):
        x = self.tokens(src if self.batch_first else src.T)
        x = self.encoder(x, src_key_padding_mask=src_key_padding_mask)
        x = x if self.batch_first else x.transpose(0, 1)
        return self.head(x[:, 0] if self.pool == "first" else x.mean(1))


class Listener(nn.Module):
    """Convolutions over time, with the channels first."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv1d(a, b, 3, 2), nn.GELU()) for a, b in ((1, 8), (8, 12))
        )

    def forward(self, wave):
        x = wave[:, None]
        for stage in self.stages:
            x = stage(x)
        return x.mean(2)


def seeded(kind, *args, **named):
    torch.manual_seed(0)
    return kind(*args, **named).eval()


def texts(*lengths, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, vocabulary, (1, n), generator=generator) for n in lengths]


def padded(samples, left=False, name="input_ids"):
    side = "left" if left else "right"
    values, mask = (
        nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side=side)
        for each in ([x[0] for x in samples], [torch.ones(x.shape[1]).long() for x in samples])
    )
    return {name: values, "attention_mask": mask}
