"""The instructions with which `torch.save` writes a plain tensor, as patterns that pass over one in a step.

Such tensors are most of any large pickle. Whatever does not match is read an instruction at a time.
"""

from __future__ import annotations

import functools
import re

from ckptscope.pickles.opcodes import named

TENSORS_IN_A_RUN = 16


def _op(names: str) -> bytes:
    """Matches these opcodes, one after another."""
    return re.escape(named(names))


def _either(*patterns: bytes) -> bytes:
    return b"(?:" + b"|".join(patterns) + b")"


_GET = _either(_op("BINGET") + b".", _op("LONG_BINGET") + b"....")
_ANY_PUT = _either(_op("LONG_BINPUT") + b"....", _op("BINPUT") + b".")
_NUMBER = _either(_op("BININT1") + b".", _op("BININT2") + b"..", _op("BININT") + b"....")
_NUMBERS = _either(
    _NUMBER + _op("TUPLE1"),
    _NUMBER * 2 + _op("TUPLE2"),
    _NUMBER * 3 + _op("TUPLE3"),
    _op("MARK") + _NUMBER + b"{4,8}" + _op("TUPLE"),
)


def _string(longest: int) -> bytes:
    return _op("BINUNICODE") + _either(*(b"\\x%02x\\0\\0\\0.{%d}" % (n, n) for n in range(1, longest + 1)))


def _put(memo_pages: int) -> bytes:
    return _either(_op("LONG_BINPUT") + b"..[\\0-\\x%02x]\\0" % memo_pages, _op("BINPUT") + b".")


def _tensor(put: bytes, group: bytes) -> bytes:
    """`group` wraps the parts that `captured_tensor` lists."""
    put = group % put
    # Every CPU tag is one string, read from the memo; torch makes an accelerator's anew for each tensor.
    text = _either(group % _string(16) + put, group % _GET)
    sizes = _either(_op("EMPTY_TUPLE"), _NUMBERS + put)
    storage_id = _op("MARK") + _GET + _GET + text + text + _NUMBER + _op("NONE") + b"?" + _op("TUPLE") + put
    requires_grad = b"[" + _op("NEWTRUE NEWFALSE") + b"]"
    hooks = _GET + _op("EMPTY_TUPLE REDUCE") + put
    arguments = storage_id + _op("BINPERSID") + _NUMBER + sizes + sizes + requires_grad + hooks
    return group % _GET + _op("MARK") + arguments + _op("TUPLE") + put + _op("REDUCE") + put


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
    return re.compile(_tensor(_ANY_PUT, b"(%s)"), re.DOTALL)


@functools.cache
def captured_entry(longest_name: int) -> re.Pattern[bytes]:
    """A key of a state dict and its put (groups 1 and 2), and then the groups of `captured_tensor`."""
    return re.compile(b"(%s)(%s)" % (_string(longest_name), _ANY_PUT) + _tensor(_ANY_PUT, b"(%s)"), re.DOTALL)


def puts_that_may_be_read(data: bytes) -> set[bytes]:
    """Each instruction that fills a memo slot which a binary get reads, and more: any byte may look like a get."""
    long_slots = re.findall(_op("LONG_BINGET") + b"(?=(....))", data, re.DOTALL)
    short_slots = [bytes([slot]) for slot in range(256)]
    long_slots += [slot + bytes(3) for slot in short_slots]
    long_put, short_put = named("LONG_BINPUT"), named("BINPUT")
    return {long_put + slot for slot in long_slots} | {short_put + slot for slot in short_slots}
