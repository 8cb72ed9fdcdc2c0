import torch
import torch.nn.functional as F

from .basics import conv, has, part


def residual_block(p, x):
    h = conv(p, "conv2", conv(p, "conv1", x).relu())
    return (x + (conv(p, "conv3", h.relu()) if has(p, "conv3") else h)).relu()


def cascade(p, x, depth, unit=residual_block):
    outputs = [x]
    for step in range(depth):
        x = unit(part(p, f"units.{step}") or part(p, "units.0"), x)
        outputs.append(x)
        if has(p, "fusions"):
            x = conv(p, f"fusions.{step}", torch.cat(outputs, 1)).relu()
    return x


def carn(p, image, scale):
    mean = torch.tensor([0.4488, 0.4371, 0.4040]).to(image)[:, None, None]
    x = cascade(part(p, "body"), conv(p, "head", image - mean), 3, lambda block, h: cascade(block, h, 3))
    for index, factor in enumerate({2: [2], 3: [3], 4: [2, 2]}[scale]):
        x = F.pixel_shuffle(conv(p, f"upsamplers.x{scale}.{index}", x).relu(), factor)
    return conv(p, "tail", x) + mean
