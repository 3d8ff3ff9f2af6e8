"""A traced conversion gives what running it gives, and reads no more than it has to."""

import pytest
import torch

from dstrainer.checkpoint.conversion.lazy import LazyTensor, convert_lazily

VALUES = {"a": torch.arange(840.0).view(4, 6, 35), "b": -torch.arange(840.0).view(4, 6, 35), "c": torch.ones(3)}

STREAMED = {
    "split": lambda a, b: a.chunk(2, 1)[1].contiguous().chunk(4)[2].squeeze(0),
    "stacked": lambda a, b: torch.cat([torch.stack(a.unbind()), torch.stack(b.unbind()[::-1], dim=0)], dim=1),
    "last dimension": lambda a, b: torch.stack([a[0, :, :1], b[1, :, 3:4]], -1),
    "interleaved": lambda a, b: a.reshape(4, 3, 2, 35).transpose(1, 2).reshape(4, 6, 35),
    "repeated": lambda a, b: a[1, :1].expand(5, 35).clone(),
}
REPLAYED = {
    "transposed": lambda a, b: a.transpose(1, 2).contiguous(),
    "padded": lambda a, b: torch.cat([a, a.new_zeros(1, 6, 35)]),
    "computed": lambda a, b: (a + 2 * b)[1],
    "cast": lambda a, b: a.half(),
    "indexed": lambda a, b: a[:, [0, 3]],
    "copy of a permutation": lambda a, b: a.transpose(0, 1).clone()[2],
}


def lazily(conversion, reads):
    def lazy(name, tensor):
        def read(start, stop):
            reads.append((name, stop - start))
            return tensor.flatten()[start:stop]

        return LazyTensor(tuple(tensor.shape), tensor.dtype, read)

    return convert_lazily(conversion, {name: lazy(name, tensor) for name, tensor in VALUES.items()})


@pytest.mark.parametrize("case", STREAMED | REPLAYED)
def test_every_range(case):
    function, reads = (STREAMED | REPLAYED)[case], []
    (lazy,) = lazily(lambda tensors: {"out": function(tensors["a"], tensors.get("b"))}, reads).values()
    expected = function(VALUES["a"], VALUES["b"])
    assert (lazy.shape, lazy.dtype, reads) == (expected.shape, expected.dtype, [])
    for size in (11, lazy.numel):
        parts = [lazy.read(start, min(start + size, lazy.numel)) for start in range(0, lazy.numel, size)]
        assert torch.equal(torch.cat(parts), expected.flatten())
    if case in STREAMED:
        assert sum(count for _, count in reads) == 2 * lazy.numel
    else:
        assert sorted(name for name, _ in reads) == (["a", "b"] if case == "computed" else ["a"])


def test_a_change_in_place_is_refused():
    def conversion(tensors):
        copy = tensors["a"].clone()
        copy[0] = tensors["b"][0]
        return {"out": copy}

    with pytest.raises(NotImplementedError, match="in place"):
        lazily(conversion, [])
