"""The instructions with which `torch.save` writes a plain tensor, as patterns that pass over one in a step.

Such tensors are most of any large pickle. Whatever does not match is read an instruction at a time.
"""

from __future__ import annotations

import functools
import re

TENSORS_IN_A_RUN = 16
_GET, _NUMBER = b"(?:h.|j....)", b"(?:K.|M..|J....)"


def _string(longest: int) -> bytes:
    return b"X(?:" + b"|".join(b"\\x%02x\\0\\0\\0.{%d}" % (n, n) for n in range(1, longest + 1)) + b")"


def _put(memo_pages: int) -> bytes:
    return b"(?:r..[\\0-\\x%02x]\\0|q.)" % memo_pages


def _tensor(put: bytes, group: bytes) -> bytes:
    """`group` wraps the parts that `captured_tensor` lists."""
    put = group % put
    # Every CPU tag is one string, read from the memo; torch makes an accelerator's anew for each tensor.
    text = b"(?:" + group % _string(16) + put + b"|" + group % _GET + b")"
    sizes = b"(?:\\)|(?:N\\x85|NN\\x86|NNN\\x87|\\((?:N){4,8}t)".replace(b"N", _NUMBER) + put + b")"
    storage = b"\\(" + _GET + _GET + text + text + _NUMBER + b"N?t" + put + b"Q"
    hooks = _GET + b"\\)R" + put
    return group % _GET + b"\\(" + storage + _NUMBER + sizes + sizes + b"[\\x88\\x89]" + hooks + b"t" + put + b"R" + put


@functools.lru_cache(4)
def lone_tensor(memo_pages: int) -> re.Pattern[bytes]:
    """One tensor, whose memo slots lie in the first `memo_pages` + 1 pages of 65,536."""
    return re.compile(_tensor(_put(memo_pages), b"%s"), re.DOTALL)


@functools.lru_cache(4)
def tensor_run(memo_pages: int) -> re.Pattern[bytes]:
    """`TENSORS_IN_A_RUN` keys of a state dict, each with its tensor."""
    pair = _string(127) + _put(memo_pages) + _tensor(_put(memo_pages), b"%s")
    return re.compile(b"(?:%s){%d}" % (pair, TENSORS_IN_A_RUN), re.DOTALL)


@functools.cache
def captured_tensor() -> re.Pattern[bytes]:
    """One tensor, in groups.

    1 reads its rebuild function. Its storage's key is a literal and a put (2, 3) or a get (4), and so is
    its tag (5, 6 or 7). The rest are puts, the last of them the tensor's own.
    """
    return re.compile(_tensor(b"(?:r....|q.)", b"(%s)"), re.DOTALL)
