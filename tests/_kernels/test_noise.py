import numpy as np

from liveloader._transforms.dense.ops import EraseOp


def test_noise_is_numpys_for_the_same_seeds():
    seeds = np.array([0, 1, 2**32 - 1, 2**32, 2**63, 2**64 - 1, *range(2**40, 2**40 + 6)], "u8")
    boxes = np.array([[n, n % 3, n % 4, 300 - n, 290] for n in range(len(seeds))])
    boxes[5, 3] = 0
    for fill in ("pixels", "colour"):
        batch, wanted = np.zeros((2, len(seeds), 3, 304, 304), np.float32)
        EraseOp(1, (0, 1), (1, 1), fill).apply(batch, np.arange(len(seeds)), boxes, seeds)
        for row, top, left, high, wide in boxes.tolist():
            generator = np.random.default_rng([int(seeds[row]), top, left])
            shape = (3, high, wide) if fill == "pixels" else (3, 1, 1)
            box = wanted[row, :, top : top + high, left : left + wide]
            box[...] = generator.standard_normal(shape, np.float32)
        np.testing.assert_array_equal(batch, wanted)
        assert fill == "colour" or (np.abs(batch) > 3.66).sum() > 500  # the ziggurat's tail
