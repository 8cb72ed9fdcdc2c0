"""Ordinary, correct layers, written with no regard for our house style."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn

from attnlayers import ops


def conv(dim):
    return nn.Conv2d(dim, dim, 3, padding=1)


def depthwise(dim, drop=0.1):
    parts = nn.Conv2d(dim, dim, 3, padding=1, groups=dim), nn.BatchNorm2d(dim), nn.ReLU(inplace=True), nn.Dropout(drop)
    return nn.Sequential(*parts)


class Gated(nn.Module):
    """It has a narrow ReLU, a gate that starts at zero, and a norm that always works in float32."""

    def __init__(self, dim):
        super().__init__()
        self.squeeze = nn.Sequential(nn.Conv2d(dim, dim // 24, 1), nn.ReLU(), nn.Conv2d(dim // 24, dim, 1))
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        normal = F.normalize(x.float(), dim=1).to(x.dtype)
        return x + self.gate * normal * self.squeeze(x.mean((2, 3), keepdim=True)).sigmoid()


class Global(nn.Module):
    def __init__(self, dim, heads=6):
        super().__init__()
        self.heads, self.qkv = heads, nn.Conv2d(dim, 3 * dim, 1)

    def forward(self, x):
        b, c, h, w = x.shape
        q, k, v = self.qkv(x).reshape(b, 3, self.heads, c // self.heads, h * w).transpose(-1, -2).unbind(1)
        return F.scaled_dot_product_attention(q, k, v).transpose(-1, -2).reshape(b, c, h, w)


class WholeWindows(nn.Module):
    """It takes only sides that are multiples of 7."""

    def __init__(self, dim):
        super().__init__()
        self.attention = nn.MultiheadAttention(dim, 4, batch_first=True)

    def forward(self, x):
        windows = rearrange(x, "b c (down y) (across x) -> (b down across) (y x) c", y=7, x=7)
        out = self.attention(windows, windows, windows)[0]
        return rearrange(out, "(b down across) (y x) c -> b c (down y) (across x)", b=len(x), down=x.shape[2] // 7, y=7)


class Padded(nn.Module):
    """``torch.export`` needs another graph for a map of a single window."""

    def __init__(self, dim):
        super().__init__()

    def forward(self, x):
        b, c, h, w = x.shape
        windows = F.pad(x, (0, 0, 0, -h % 8)).reshape(b, c, -1, 8, w).transpose(2, 3)
        return windows.softmax(2).transpose(2, 3).reshape(b, c, -1, w)[:, :, :h]


class Windows(nn.Module):
    def __init__(self, dim, window_size=5):
        super().__init__()
        self.window_size, self.qkv = window_size, nn.Linear(dim, 3 * dim)
        self.table = nn.Parameter(torch.zeros((2 * window_size - 1) ** 2, 4))

    def forward(self, x):
        q, k, v = self.qkv(x.permute(0, 2, 3, 1)).unflatten(-1, (3, 4, -1)).unbind(3)
        out = ops.attention(q, k, v, ops.Tiles(self.window_size, self.window_size), self.table)
        return out.flatten(3).permute(0, 3, 1, 2)


class ReadsValues(nn.Conv2d):
    """It cannot run on the meta device."""

    def __init__(self, dim):
        super().__init__(dim, dim, 1)

    def forward(self, x):
        if x.isnan().any():
            raise ValueError("the input has NaNs")
        return super().forward(x)


class Looping(nn.Conv2d):
    """Its number of operators grows with the map."""

    def __init__(self, dim):
        super().__init__(dim, dim, 1)

    def forward(self, x):
        x, out = super().forward(x), torch.empty_like(x)
        for top in range(0, x.shape[2], 8):
            for left in range(0, x.shape[3], 8):
                window = x[..., top : top + 8, left : left + 8]
                out[..., top : top + 8, left : left + 8] = window + window.mean((2, 3), keepdim=True)
        return out


class DenseBias(Global):
    """It builds a bias for all pairs of pixels on the CPU, even if its input is on the meta device."""

    def forward(self, x):
        places = torch.arange(x.shape[2] * x.shape[3])
        nearness = (-(places[:, None] - places).abs().float()).softmax(-1).to(x)
        return super().forward(x) + (x.flatten(2) @ nearness).view_as(x)
