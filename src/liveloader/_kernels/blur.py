"""The blur kernel: a Gaussian, down and then across, with the edges reflected."""

from __future__ import annotations

import math

import numpy as np

from .._types import Array
from .addresses import bytes_at, floats_at
from .codes import ADDRESS, CHANNELS, HEIGHT, WIDTH, Y_STEP
from .jit import helper, kernel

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
def run(sources: Array, targets: Array, parameters: Array, scratch: int) -> None:
    """Blur each image. The parameters are the radius across, the radius down, and sigma."""
    for n in range(len(sources)):
        height, width, channels = sources[n, HEIGHT], sources[n, WIDTH], sources[n, CHANNELS]
        sigma, line = parameters[n, 2], width * channels
        across = int(min(parameters[n, 0], _REACH * sigma + 1))
        down = int(min(parameters[n, 1], _REACH * sigma + 1))
        down_at = scratch + 4 * (2 * across + 1)
        sums_at = down_at + 4 * (2 * down + 1)
        padded_at = sums_at + 4 * line
        _weights(across, sigma, scratch)
        _weights(down, sigma, down_at)
        sums, middle = floats_at(sums_at), floats_at(padded_at + 4 * across * channels)
        for y in range(height):
            for i in range(line):
                middle[i], sums[i] = 0.0, 0.5
            for tap in range(2 * down + 1):
                weight, from_y = floats_at(down_at)[tap], _reflected(y + tap - down, height)
                source = bytes_at(sources[n, ADDRESS] + from_y * sources[n, Y_STEP])
                for i in range(line):
                    middle[i] += weight * np.float32(source[i])
            for beyond in range(1, across + 1):
                for x in (-beyond, width - 1 + beyond):
                    for channel in range(channels):
                        inside = _reflected(x, width) * channels + channel
                        middle[x * channels + channel] = middle[inside]
            for tap in range(2 * across + 1):
                weight, shifted = floats_at(scratch)[tap], floats_at(padded_at + 4 * tap * channels)
                for i in range(line):
                    sums[i] += weight * shifted[i]
            out = bytes_at(targets[n, ADDRESS] + y * line)
            for i in range(line):
                out[i] = np.int32(sums[i])
