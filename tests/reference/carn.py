import torch
import torch.nn.functional as F

from .basics import conv, part, pointwise


def residual_block(p, x):
    return (x + conv(p, "conv2", conv(p, "conv1", x).relu())).relu()


def efficient_residual_block(p, x, groups=4):
    h = conv(p, "conv2", conv(p, "conv1", x, groups=groups).relu(), groups=groups)
    return (x + pointwise(p, "conv3", h.relu())).relu()


UNITS = {"ResidualBlock": residual_block, "EfficientResidualBlock": efficient_residual_block}


def cascade(p, x, depth, unit=residual_block, shared=False, cascade=True):
    """``unit`` is an oracle, or the class of one of CARN's own units."""
    outputs, unit = [x], UNITS.get(unit.__name__, unit)
    for step in range(depth):
        x = unit(part(p, f"units.{0 if shared else step}"), x)
        outputs.append(x)
        if cascade:
            x = pointwise(p, f"fusions.{step}", torch.cat(outputs, 1)).relu()
    return x


def carn(p, image, scale):
    """The whole network. Its parameters tell which variant it is."""
    is_mobile = bool(part(p, "body.units.0.units.0.conv3"))

    def block(p, x):
        unit = efficient_residual_block if is_mobile else residual_block
        return cascade(p, x, 3, unit, shared=is_mobile, cascade=bool(part(p, "fusions")))

    mean = torch.tensor([0.4488, 0.4371, 0.4040]).to(image)[:, None, None]
    x = cascade(part(p, "body"), conv(p, "head", image - mean), 3, block, cascade=bool(part(p, "body.fusions")))
    for index, factor in enumerate({2: [2], 3: [3], 4: [2, 2]}[scale]):
        x = F.pixel_shuffle(conv(p, f"upsamplers.x{scale}.{index}", x, groups=4 if is_mobile else 1).relu(), factor)
    return conv(p, "tail", x) + mean
