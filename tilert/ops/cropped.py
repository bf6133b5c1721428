"""An operator of which only one box is computed, from only those boxes of its inputs it needs."""

from dataclasses import dataclass
from operator import mul
from typing import Any

from tilert.jit.kernel import Launch
from tilert.ops.base import Layout, Op, TensorSpec
from tilert.ops.footprint import Follow, Footprint
from tilert.region import Region, Shape, Tile, box_shape


@dataclass(frozen=True)
class Cropped(Op):
    """To the scheduler, its tensors are as small as their boxes, and start at 0.

    A Plan calls `op` itself, with the boxes moved back to where they lie in the whole tensors. So
    a kernel sees the positions that it would without the crop, and gives the same bits.
    """

    op: Op
    wholes: tuple[TensorSpec, ...]
    regions: tuple[Region, ...]
    """For the output and then each input, the whole tensor and the box of it that exists. The
    output's box is made of whole grains."""

    @property
    def untrusted(self) -> bool:  # type: ignore[override]
        return self.op.untrusted

    @property
    def origins(self) -> list[Shape]:
        return [tuple(start for start, _ in region) for region in self.regions]

    def infer(self, *_: TensorSpec) -> TensorSpec:
        return self.wholes[0]._replace(shape=box_shape(self.regions[0]))

    def footprint(self, *_: TensorSpec) -> tuple[Footprint, ...]:
        out, *inputs = self.origins

        def moved(follow: Follow, origin: int) -> Follow:
            def reach(start: Any, stop: Any) -> tuple[Any, Any]:
                low, high = follow.reach(start + out[follow.axis], stop + out[follow.axis])
                return low - origin, high - origin

            return Follow(follow.axis, reach)

        return tuple(
            Footprint(x and moved(x, at) for x, at in zip(footprint, origin, strict=True))
            for footprint, origin in zip(self.op.footprint(*self.wholes), inputs, strict=True)
        )

    def grain(self, *_: TensorSpec) -> Shape:
        return self.op.grain(*self.wholes)

    def flops(self, *_: TensorSpec) -> float:
        return self.op.flops(*self.wholes)

    def effort(self, *_: TensorSpec) -> float:
        return self.op.effort(*self.wholes)

    def temporaries(self, *tiles: TensorSpec) -> int:
        return self.op.temporaries(*tiles)

    def native(self, *_: TensorSpec) -> Launch | None:
        return self.op.native(*self.wholes) if all(x.size for x in self.wholes) else None

    def view(self, x: TensorSpec, layout: Layout) -> Layout | None:
        out, source = self.origins
        whole = layout._replace(offset=layout.offset - sum(map(mul, source, layout.strides)))
        view = self.op.view(self.wholes[1], whole)
        return view and view._replace(offset=view.offset + sum(map(mul, out, view.strides)))

    def compute(self, out: Tile, *inputs: Tile) -> None:
        raise AssertionError("a Plan calls the operator inside a Cropped")
