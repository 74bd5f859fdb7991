"""Working on several small arrays at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

LARGEST = 2**24
"""Bytes. A larger array keeps BLAS's own threads busy, and several at once would cost memory."""


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def side_by_side[T, R](function: Callable[[T], R], items: Iterable[T], like: Any) -> list[R]:
    """`map`, with BLAS's threads each taking an item, if items are as small as the array `like`.

    Small decompositions and NumPy's own loops gain little from threads inside one call.
    """
    threads = min((each.num_threads for each in _blas().lib_controllers), default=1)
    if threads == 1 or not (isinstance(like, np.ndarray) and 2**16 < like.nbytes <= LARGEST):
        return list(map(function, items))
    with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
