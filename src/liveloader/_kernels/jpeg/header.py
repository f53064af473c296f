"""Parsing the segments before the scan, and refusing all that libjpeg or Pillow might refuse."""

from __future__ import annotations

from ..jit import helper
from .instructions import read8, read64, write64

# A parsed header is 64-bit fields at these offsets.
WIDTH, HEIGHT, CHANNELS, RESTART_INTERVAL = 0, 8, 16, 24
ACROSS, DOWN = 32, 40
"""The luma blocks of an MCU in each direction."""
QUANTISERS, DC_CODES, AC_CODES = 48, 72, 96
"""For each of three components, the address of its table's definition in the file."""
_DEFINED_QUANTISERS, _DEFINED_CODES = 120, 152
HEADER_SIZE = 256

_SOF0, _SOF1, _DHT, _SOS, _DQT, _DRI, _COM = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD, 0xFE
_APP0, _APP2, _APP13, _APP14, _APP15 = 0xE0, 0xE2, 0xED, 0xEE, 0xEF
_JFIF, _ADOBE, _ICC, _RESOURCE = (
    int.from_bytes(name, "big") for name in (b"JFIF", b"Adob", b"ICC_", b"8BIM")
)
_LONGEST_SIDE = 65500


@helper
def _word(at: int) -> int:
    return read8(at) << 8 | read8(at + 1)


@helper
def _define_quantisers(at: int, end: int, header: int) -> bool:
    while at < end:
        kind = read8(at)
        if kind & ~0x13:
            return False
        write64(header + _DEFINED_QUANTISERS + 8 * (kind & 3), at)
        at += 129 if kind >> 4 else 65
    return at == end


@helper
def _define_codes(at: int, end: int, header: int) -> bool:
    while at + 17 <= end:
        kind, symbols, unused = read8(at), 0, 1
        for length in range(1, 17):
            symbols += read8(at + length)
            unused = 2 * unused - read8(at + length)
        following = at + 17 + symbols
        # The code of all ones must stay unused.
        if kind & ~0x13 or unused < 1 or symbols > 256 or following > end:
            return False
        symbol = at + 17
        while kind < 4 and symbol < following:
            if read8(symbol) > 15:
                return False
            symbol += 1
        write64(header + _DEFINED_CODES + 8 * (kind >> 2 | kind & 3), at)
        at = following
    return at == end


@helper
def _describe(frame: int, scan: int, header: int) -> bool:
    """Fill `header` from a frame and a scan segment, which have room for the same components."""
    height, width, channels = _word(frame + 1), _word(frame + 3), read8(frame + 5)
    if read8(frame) != 8 or min(width, height) < 1 or max(width, height) > _LONGEST_SIDE:
        return False
    across, down = read8(frame + 7) >> 4, read8(frame + 7) & 15
    if min(across, down) < 1 or max(across, down) > (4 if channels == 1 else 2):
        return False
    for number in range(channels):
        component = frame + 6 + 3 * number
        quantiser, codes = read8(component + 2), read8(scan + 2 + 2 * number)
        if read8(component) != read8(scan + 1 + 2 * number) or quantiser > 3 or codes & ~0x33:
            return False
        # Ascending identifiers are distinct, and are not "RGB", which would name the colour space.
        if number and (read8(component + 1) != 0x11 or read8(component) <= read8(component - 3)):
            return False
        quantiser = read64(header + _DEFINED_QUANTISERS + 8 * quantiser)
        dc = read64(header + _DEFINED_CODES + 8 * (codes >> 4))
        ac = read64(header + _DEFINED_CODES + 8 * (4 + (codes & 3)))
        if quantiser == 0 or dc == 0 or ac == 0:
            return False
        write64(header + QUANTISERS + 8 * number, quantiser)
        write64(header + DC_CODES + 8 * number, dc)
        write64(header + AC_CODES + 8 * number, ac)
    write64(header + WIDTH, width)
    write64(header + HEIGHT, height)
    write64(header + CHANNELS, channels)
    write64(header + ACROSS, 1 if channels == 1 else across)
    write64(header + DOWN, 1 if channels == 1 else down)
    return True


@helper
def parse_header(data: int, end: int, header: int) -> int:
    """Fill `header` and return the address of the entropy-coded data, or 0 to refuse the file."""
    if end - data < 4 or _word(data) != 0xFFD8:
        return 0
    for field in range(0, HEADER_SIZE, 8):
        write64(header + field, 0)
    at, frame, channels, is_jfif, is_rgb = data + 2, 0, 0, False, False
    while at + 4 <= end and read8(at) == 0xFF:
        marker, size, body = read8(at + 1), _word(at + 2) - 2, at + 4
        at = body + size
        if size < 0 or at > end:
            break
        name = _word(body) << 16 | _word(body + 2) if size >= 4 else 0
        if marker == _SOS:
            is_valid = frame != 0 and size == 4 + 2 * channels and read8(body) == channels
            is_supported = is_valid and (channels == 1 or is_jfif or not is_rgb)
            return at if is_supported and _describe(frame, body, header) else 0
        if marker == _DQT:
            is_valid = _define_quantisers(body, at, header)
        elif marker == _DHT:
            is_valid = _define_codes(body, at, header)
        elif _SOF0 <= marker <= _SOF1:
            channels = 1 if size == 9 else 3
            is_valid = frame == 0 and size == 6 + 3 * channels and read8(body + 5) == channels
            frame = body
        elif marker == _DRI and size == 2:
            is_valid = True
            write64(header + RESTART_INTERVAL, _word(body))
        # Pillow indexes into these four kinds of segment without checking their lengths.
        elif marker == _APP0 and name == _JFIF:
            is_valid = is_jfif = size >= 14 and read8(body + 4) == 0
        elif marker == _APP14 and name == _ADOBE:
            is_valid = size >= 12 and read8(body + 4) == ord("e")
            is_rgb = is_valid and read8(body + 11) == 0
        elif marker == _APP2 and name == _ICC:
            is_valid = size >= 14
        elif marker == _APP13 and size >= 6:
            is_valid = _word(at - 6) << 16 | _word(at - 4) != _RESOURCE
        else:
            is_valid = _APP0 <= marker <= _APP15 or marker == _COM
        if not is_valid:
            break
    return 0
