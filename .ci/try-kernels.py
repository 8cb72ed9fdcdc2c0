"""Fails unless the installed attnlayers runs its native kernels, and they agree with the plain layers."""

import torch

import attnlayers as al

net, image = al.from_pretrained("mlaan-x4"), torch.rand(3, 40, 50)
with torch.no_grad():
    expected = net(image[None])[0].clamp(0, 1)
with al.attention_backend("native"):  # this raises if the kernels are missing
    torch.testing.assert_close(al.upscale(net, image), expected, rtol=0, atol=1e-4)
