"""The blur kernel: a Gaussian, down and then across, with the edges reflected."""

from __future__ import annotations

import math

import numpy as np

from ..addresses import bytes_at, doubles_at, floats_at, signed_longs_at
from ..codes import ADDRESS, CHANNEL_STEP, CHANNELS, HEIGHT, WIDTH, Y_STEP
from ..jit import helper, kernel

_REACH = 5.0
"""The blur's reach in sigmas. Taps beyond it weigh under a thousandth of a grey level."""


@helper
def _reflected(place: int, length: int) -> int:
    place = abs(place)
    return max(0, min(place, 2 * length - 2 - place))


@helper
def _weights(radius: int, sigma: float, at: int) -> None:
    weights, total = floats_at(at), 0.0
    for tap in range(2 * radius + 1):
        weights[tap] = math.exp(-0.5 * ((tap - radius) / sigma) ** 2)
        total += weights[tap]
    for tap in range(2 * radius + 1):
        weights[tap] /= total


@kernel
def run(source_at: int, target_at: int, parameters_at: int, scratch: int) -> int:
    """Blur an image. The parameters are the radius across, the radius down, and sigma."""
    source, target = signed_longs_at(source_at), signed_longs_at(target_at)
    height, width, channels = source[HEIGHT], source[WIDTH], source[CHANNELS]
    parameters = doubles_at(parameters_at)
    sigma = parameters[2]
    across = int(min(parameters[0], _REACH * sigma + 1))
    down = int(min(parameters[1], _REACH * sigma + 1))
    # The channels' rows lie end to end, each with its padding, so that one loop crosses them all.
    padded = width + 2 * across
    line = channels * padded - 2 * across
    down_at = scratch + 4 * (2 * across + 1)
    sums_at = down_at + 4 * (2 * down + 1)
    padded_at = sums_at + 4 * line
    _weights(across, sigma, scratch)
    _weights(down, sigma, down_at)
    sums = floats_at(sums_at)
    for y in range(height):
        for i in range(line):
            floats_at(padded_at)[across + i], sums[i] = 0.0, 0.5
        for channel in range(channels):
            middle = floats_at(padded_at + 4 * (channel * padded + across))
            plane = source[ADDRESS] + channel * source[CHANNEL_STEP]
            for tap in range(2 * down + 1):
                weight = floats_at(down_at)[tap]
                row = bytes_at(plane + _reflected(y + tap - down, height) * source[Y_STEP])
                for x in range(width):
                    middle[x] += weight * np.float32(row[x])
            for beyond in range(1, across + 1):
                for x in (-beyond, width - 1 + beyond):
                    middle[x] = middle[_reflected(x, width)]
        for tap in range(2 * across + 1):
            weight, shifted = floats_at(scratch)[tap], floats_at(padded_at + 4 * tap)
            for i in range(line):
                sums[i] += weight * shifted[i]
        for channel in range(channels):
            out = bytes_at(target[ADDRESS] + (channel * height + y) * width)
            own = floats_at(sums_at + 4 * channel * padded)
            for x in range(width):
                out[x] = np.int32(own[x])
    return 1
