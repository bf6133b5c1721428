"""Pieces of networks, as their authors write them. Each takes and gives a (N, C, H, W) tensor.

Some have stored sizes that `any_size` follows, and others have ones that it must refuse.
"""

from tests.model.any_size.exporting import (
    END,
    combine,
    concat,
    conv,
    crop,
    mean,
    pad,
    reshape,
    resize,
    transpose,
    upscale,
)

FOLLOWED, DOUBTFUL = [], []


def followed(block):
    FOLLOWED.append(block)
    return block


def doubtful(block):
    DOUBTFUL.append(block)
    return block


@followed
def convolution(x):
    return conv(x)


@followed
def skip_after_the_resize(x):
    """The tensor that the Resize is joined with comes later in the file."""
    half = conv(x, stride=2)
    up = resize(conv(half, stride=2), half.size(2), half.size(3))
    return upscale(combine("Add", up, conv(x, stride=2)))


@followed
def skip_connection(x):
    skip = conv(x)
    return concat(resize(conv(skip, stride=2), skip.size(2), skip.size(3)), skip)


@followed
def resize_that_changes_nothing(x):
    up = upscale(conv(x, stride=2))
    return concat(resize(up, x.size(2), x.size(3)), x)


@followed
def pooled_branch(x):
    return concat(conv(resize(mean(x), x.size(2), x.size(3))), x)


@followed
def unshuffle(x):
    _, c, h, w = x.sizes()
    blocks = transpose(reshape(x, -1, c, h // 2, 2, w // 2, 2), 0, 1, 3, 5, 2, 4)
    return reshape(blocks, -1, c * 4, h // 2, w // 2)


@followed
def shuffle(x):
    n, _, h, w = x.sizes()
    blocks = transpose(reshape(conv(x, 8), n, 2, 2, 2, h, w), 0, 1, 4, 2, 5, 3)
    return reshape(blocks, n, 2, h * 2, w * 2)


@followed
def shuffle_of_channels(x):
    n, _, h, w = x.sizes()
    return reshape(transpose(reshape(conv(x, 6), n, 2, 3, h, w), 0, 2, 1, 3, 4), n, -1, h, w)


@followed
def crop_of_nothing(x):
    return crop(crop(conv(x), 2, 0, x.size(2)), 3, 0, x.size(3))


@followed
def border(x):
    return crop(crop(pad(x, 2, 2, 1, 1), 2, 1, -1), 3, 1, END)


@followed
def every_other_row(x):
    return crop(x, 2, 1, x.size(2), 2)


@followed
def gate_from_all_pixels(x):
    flat = reshape(x, x.size(0), x.size(1), -1)
    top = x.exporter.add("ReduceMax", (*x.shape[:2], 1), flat, [2])
    return combine("Mul", x, reshape(top, x.size(0), -1, 1, 1))


@followed
def rows_for_columns(x):
    return transpose(x, 0, 1, 3, 2)


@doubtful
def resize_by_sizes(x):
    return resize(x, x.size(2) * 3, x.size(3) * 3)


@doubtful
def tokens_and_back(x):
    n, c, h, w = x.sizes()
    tokens = transpose(reshape(x, n, c, -1), 0, 2, 1)
    mixed = x.exporter.add("Softmax", tokens.shape, tokens, axis=2)
    return conv(reshape(transpose(mixed, 0, 2, 1), n, c, h, w))


@doubtful
def back_with_a_free_height(x):
    n, c, _, w = x.sizes()
    return conv(reshape(reshape(x, n, c, -1), n, c, -1, w))


@doubtful
def back_with_a_free_width(x):
    n, c, h, _ = x.sizes()
    return conv(reshape(reshape(x, n, c, -1), n, c, h, -1))


@doubtful
def windows_as_a_batch(x):
    _, c, h, w = x.sizes()
    cells = transpose(reshape(x, -1, c, h // 4, 4, w // 4, 4), 0, 2, 4, 1, 3, 5)
    return conv(reshape(cells, -1, c, 4, 4))


@doubtful
def quadrants_as_channels(x):
    n, c, h, w = x.sizes()
    cells = transpose(reshape(x, n, c, 2, h // 2, 2, w // 2), 0, 1, 2, 4, 3, 5)
    return reshape(cells, n, -1, h // 2, w // 2)


@doubtful
def upper_half(x):
    return crop(x, 2, 0, x.size(2) // 2)


@doubtful
def last_three_quarters(x):
    return crop(x, 3, x.size(3) // 4, END)


@doubtful
def all_but_the_last_row(x):
    return crop(x, 2, 0, x.size(2) - 1)


@doubtful
def roll_by_half(x):
    half = x.size(3) // 2
    return concat(crop(x, 3, half, END), crop(x, 3, 0, half), 3)


@doubtful
def padded_to_a_multiple_of_the_stride(x):
    h = x.size(2)
    y = pad(x, 0, (h + 7) // 8 * 8 - h, 0, 0)
    return conv(conv(conv(y, stride=2), stride=2), stride=2)


def padded_to_a_multiple_of_16(x):
    """Where it pads nothing, the file does not hold the 16, and only a stride hints at it."""
    h = x.size(2)
    return conv(pad(x, 0, (h + 15) // 16 * 16 - h, 0, 0))


@doubtful
def padded_and_cropped_back(x):
    h, w = x.size(2), x.size(3)
    y = upscale(conv(pad(x, 0, h % 2, 0, w % 2), stride=2))
    return crop(crop(y, 2, 0, h), 3, 0, w)


@doubtful
def mean_as_a_sum(x):
    total = x.exporter.add("ReduceSum", (*x.shape[:2], 1, 1), x, [2, 3])
    count = x.exporter.scalar(x.size(2) * x.size(3))
    return combine("Add", x, combine("Div", total, count))


@doubtful
def gram_matrix(x):
    n, c, h, w = x.sizes()
    flat = reshape(x, n, c, -1)
    gram = x.exporter.add("MatMul", (n, c, c), flat, transpose(flat, 0, 2, 1))
    gram = combine("Div", gram, x.exporter.scalar(c * h * w))
    return combine("Add", x, mean(reshape(gram, n, c, c, 1)))


@doubtful
def middle_row(x):
    n, c, h, w = x.sizes()
    return combine("Add", x, x.exporter.add("Gather", (n, c, 1, w), x, [h // 2], axis=2))


@doubtful
def mean_everywhere(x):
    return x.exporter.add("Expand", x.shape, mean(x), x.sizes())


@doubtful
def sorted_rows(x):
    e = x.exporter
    name = e.node("TopK", x, [x.size(3)])
    e._nodes[-1].output.append(f"{name}_indices")
    return type(x)(e, name, x.shape)
