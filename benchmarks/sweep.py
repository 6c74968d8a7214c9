"""Times a few hundred ordinary layers beside PyTorch's real ones, to find any that is slow.

python -m benchmarks.sweep                  all of them: about ten minutes
python -m benchmarks.sweep groups= rank=3   those whose description holds one of these
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.cases import Case
from benchmarks.contender import Contender

_SECONDS_IN_A_TURN = 0.03
# The size, the channels and the batch, from a network's first stage to its last.
_IMAGES = [(128, 16, 2), (56, 64, 8), (32, 128, 1), (28, 128, 16), (14, 256, 32), (8, 512, 8)]
_SERIES = [(4000, 16, 8), (1000, 128, 8), (100, 512, 16)]
_VOLUMES = [(32, 16, 2), (16, 64, 2), (8, 128, 4)]
_PICTURES = [(32, 4, 64), (224, 4, 4)]
_ROWS = [(1, width, rows) for width in (64, 256, 1024, 4096) for rows in (1, 64, 2048)][:-1]
# Shapes, and the options of each layer that meets them. "c" is the input's channels.
_CONVOLUTIONS: list[tuple[Any, ...]] = [
    (_IMAGES, "window=1", "window=1,features={c_times_4}", "window=1,stride=2", "window=3"),
    (_IMAGES, "stride=2,features={c_times_2}", "window=5", "window=2,stride=2", "features=4"),
    (_IMAGES, "dilation=2", "dilation=6", "transposed=True,stride=2"),
    (_IMAGES, *(f"transposed=True,stride=2,window={w},features={{c_by_2}}" for w in (2, 4))),
    (_IMAGES, "groups={c_by_4}", "groups={c_by_4},window=7", "groups={c_by_4},stride=2"),
    (_IMAGES, "groups={c_by_4},window=4,stride=2,transposed=True", "groups=2", "groups=4,window=1"),
    (_IMAGES[1:], "groups={c_by_16}"),
    (_IMAGES[::2], "window=7", "window=13", "groups={c_by_4},window=31"),
    (_PICTURES, *(f"features=64,window={w},stride={s}" for w, s in [(3, 1), (7, 2), (9, 1)])),
    (_PICTURES, "features=96,window=4,stride=4", "features=384,window=16,stride=16"),
    (_SERIES, *(f"rank=1,window={window}" for window in (1, 3, 9, 31))),
    (_SERIES, "rank=1,dilation=16", "rank=1,window=8,stride=4", "rank=1,window=31,groups={c_by_4}"),
    (_SERIES, "rank=1,window=16,stride=4,transposed=True,features={c_by_2}"),
    (
        [(16000, 4, 4)],
        *(
            f"rank=1,features=64,window={w},stride={s}"
            for w, s in [(251, 1), (10, 5), (400, 160), (1024, 4)]
        ),
    ),
    (_VOLUMES, "rank=3", "rank=3,window=1", "rank=3,stride=2", "rank=3,groups={c_by_4}"),
    (_VOLUMES, "rank=3,window=2,stride=2,transposed=True", "rank=3,dilation=2"),
]


def layers() -> Iterator[Case]:
    """The algebras take turns at the convolutions."""
    names = itertools.cycle(["quaternion_conv", "phm_conv", "quaternion_conv"])
    for shapes, *variants in _CONVOLUTIONS:
        for options in variants:
            next(names)
            for size, c, batch in shapes:
                sizes = {f"c_by_{k}": c // k for k in (2, 4, 16)} | {
                    f"c_times_{k}": c * k for k in (2, 4)
                }
                yield Case(f"{next(names)},{options.format(**sizes)}", size, c, batch, "")
    for size, channels, batch in _IMAGES:
        for options in ("window=1", "window=3", "dilation=2", "transposed=True,stride=2"):
            yield Case(f"vectormap_conv,{options}", size, channels * 3 // 4, batch, "")
    for name, shape in itertools.product(["quaternion_dense", "phm_dense"], _ROWS):
        yield Case(name, *shape, "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", default=["train", "infer"])
    arguments = parser.parse_args()
    listed = (layer._replace(task=task) for layer in layers() for task in arguments.tasks)
    cases = [case for case in listed if any(word in str(case) for word in arguments.words)]

    ratios = {}
    with tempfile.TemporaryDirectory() as cache:
        ours, theirs = field = [Contender(name, cases[0], cache) for name in ("hyperjax", "torch")]
        print("× eager | ms, ours / eager | Layer")
        for case in cases:
            for contender in field:
                contender.start(case)
            for contender in arguments.rounds * field:
                contender.take_turn(_SECONDS_IN_A_TURN)
            ratios[case] = ours.ratio_to(theirs)
            times = " / ".join(f"{1e3 * statistics.median(each.times):.2f}" for each in field)
            print(f"{ratios[case]:.2f} | {times} | {case}", flush=True)
        for contender in field:
            contender.finish()
    for task in arguments.tasks:
        found = {case: ratio for case, ratio in ratios.items() if case.task == task}
        worst, slow = min(found, key=found.__getitem__), sum(r < 0.5 for r in found.values())
        print(f"\n{task}: {len(found)} layers, median {statistics.median(found.values()):.2f}×")
        print(f"{slow} under half of PyTorch's speed; the worst is {found[worst]:.2f}×: {worst}")


if __name__ == "__main__":
    main()
