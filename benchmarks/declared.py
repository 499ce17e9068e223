"""What `gm.reference` adds to a call outside gm: python benchmarks/declared.py"""

from timing import medians

import gm

CALLS = 200_000


def kernel(x, weight, eps=1e-6):
    return x


def calls_of(function):
    def run():
        for _ in range(CALLS):
            function(1, 2, eps=3)

    return run


if __name__ == "__main__":
    times = medians({"bare": calls_of(kernel), "declared": calls_of(gm.reference(kernel, lambda x, weight, eps: x))}, 9)
    print(f"{1e6 * (times['declared'] - times['bare']) / CALLS:.2f} µs more for each call of a function")
