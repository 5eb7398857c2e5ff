"""Small models in the styles of libraries other than transformers."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, 2, width // 2).permute(2, 0, 3, 1, 4).unbind(0)
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, length, width))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)
        self.drop = nn.Dropout(0.0)

    def forward(self, x):
        return self.drop(self.fc2(self.act(self.fc1(x))))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x * self.gamma


class ScaledBlock(nn.Module):
    """As in timm: each branch is scaled, and may be dropped."""

    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.gain1, self.drop_path = nn.LayerNorm(WIDTH), Attention(), Gain(), nn.Identity()
        self.norm2, self.mlp, self.gain2 = nn.LayerNorm(WIDTH), Mlp(), Gain()

    def forward(self, x):
        x = x + self.drop_path(self.gain1(self.attn(self.norm1(x))))
        x = x + self.drop_path(self.gain2(self.mlp(self.norm2(x))))
        return x


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class SequentialBlock(nn.Module):
    """As in open_clip: torch's attention behind a method, and a sequence for the MLP."""

    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.mlp = nn.Sequential(OrderedDict(up=nn.Linear(WIDTH, 64), gelu=QuickGelu(), down=nn.Linear(64, WIDTH)))

    def attend(self, query, mask=None):
        return self.attn(query, query, query, need_weights=False, attn_mask=mask)[0]

    def forward(self, query, mask=None):
        x = query + self.attend(query=self.ln_1(query), mask=mask)
        x = x + self.mlp(self.ln_2(x))
        return x


class PlainNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, None, 1e-5)


class PlainBlock(nn.Module):
    """As in nanoGPT."""

    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2, self.mlp = PlainNorm(), Attention(), PlainNorm(), Mlp()

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class LanguageModel(nn.Module):
    """Returns `(logits, loss)`. `finish` stands between the head and the loss."""

    def __init__(self, block, finish=None):
        super().__init__()
        self.embedding = nn.Embedding(99, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(2))
        self.head = nn.Linear(WIDTH, 99)
        self.finish = finish or nn.Identity()

    def forward(self, input_ids, labels=None):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        logits = self.finish(self.head(x))
        if labels is None:
            return logits, None
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), ignore_index=-1)


class MlpBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))
