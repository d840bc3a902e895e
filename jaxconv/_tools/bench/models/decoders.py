"""Networks that make images and video, and a loss that judges them."""

from typing import Any

from jaxconv._tools.bench.models.layers import Layers, diffusion_blocks


def image_vae(nn: Layers, x: Any) -> Any:
    """A latent diffusion model's decoder: GroupNorm, one attention, and three upsamplings."""
    layer, block = diffusion_blocks(nn, groups=32)
    x = block(nn.conv(x, 256, 3, bias=True), 256)
    normed = nn.group_norm(x, 32)
    x = x + nn.dense(nn.attend(*(nn.dense(normed, 256) for _ in range(3))), 256)
    for width in (256, 128, 64):
        x = block(nn.conv(nn.resize(x), nn.channels(x), 3, bias=True), width)
    return layer(x, 3)


def video_vae(nn: Layers, clip: Any) -> Any:
    """A causal decoder that takes four frames at a time, and caches two for each layer."""

    def layer(x: Any, width: int) -> Any:
        return nn.causal_conv(nn.activate("silu", nn.rms_norm(x)), width)

    def upsampled(frame: Any) -> Any:
        return nn.conv(nn.resize(frame), nn.channels(frame) // 2, 3, bias=True)

    def block(x: Any) -> Any:
        return x + layer(layer(x, nn.channels(x)), nn.channels(x))

    def decode(x: Any) -> Any:
        x = block(nn.causal_conv(x, 192))
        for _ in range(2):
            x = block(nn.by_frames(upsampled, x))
        return layer(x, 3)

    return nn.by_chunks(decode, clip, 4)


def world_model(nn: Layers, x: Any) -> Any:
    """It draws small frames with 5x5 filters, each after an upsampling."""
    for width in (128, 96, 64):
        x = nn.activate("silu", nn.rms_norm(nn.conv(nn.repeat(x), width, 5, bias=True)))
    return nn.activate("sigmoid", nn.conv(nn.repeat(x), 3, 5, bias=True))


def ssim(nn: Layers, x: Any) -> Any:
    """One small layer restores an image, so nearly all of the work is the loss."""
    return nn.ssim(nn.activate("sigmoid", nn.conv(x, 3, 3, bias=True)), nn.activate("sigmoid", x))
