"""Times one loader: `python loaders.py NAME PATH SMALL`. The small file is loaded first, untimed. Prints JSON."""

import json
import mmap
import os
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# FlashPack would otherwise map the file lazily, which is not owned memory.
os.environ.update(FLASHPACK_CPU_PARALLEL_READ="1", AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")

import torch

import ckptscope

State = dict[str, torch.Tensor]
_RAW_THREADS, _RAW_BLOCK = 16, 8 << 20


def raw(path: str) -> State:
    """Direct reads into a few reused buffers: what the disk gives to a reader that keeps nothing."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read_share(share: int) -> None:
        buffer = mmap.mmap(-1, _RAW_BLOCK, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(share * _RAW_BLOCK, os.path.getsize(path), _RAW_THREADS * _RAW_BLOCK):
            os.preadv(fd, [buffer], offset)

    with ThreadPoolExecutor(_RAW_THREADS) as pool:
        list(pool.map(read_share, range(_RAW_THREADS)))
    os.close(fd)
    return {}


def safetensors(path: str) -> State:
    from safetensors.torch import load_file

    return {name: mapped.clone() for name, mapped in load_file(path).items()}


def fastsafetensors(path: str) -> State:
    import fastsafetensors as library

    with library.fastsafe_open([path], device="cpu", nogds=True) as opened:
        names = opened.keys()
        return dict(zip(names, map(opened.get_tensor, names), strict=True))


def runai(path: str) -> State:
    import runai_model_streamer as library

    with library.SafetensorsStreamer() as reader:
        reader.stream_file(path, owned=True)
        return dict(reader.get_tensors())


def tensorizer(path: str) -> State:
    import tensorizer as library

    with library.TensorDeserializer(path, device="cpu") as opened:
        return dict(opened.items())


def flashpack(path: str) -> State:
    from flashpack import deserialization as library

    blocks, metadata = library.read_flashpack_file(path, device="cpu")
    return dict(library.iterate_from_flash_tensor(blocks, metadata))


LOADERS = {"ckptscope": ckptscope.load, "ckptscope-safetensors": ckptscope.load, "torch": torch.load}
LOADERS |= {loader.__name__: loader for loader in (raw, safetensors, fastsafetensors, runai, tensorizer, flashpack)}


def status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def main(name: str, path: str, small: str) -> None:
    LOADERS[name](small)
    # A hypervisor is slow to back a page at its first touch, which is no loader's doing.
    mmap.mmap(-1, os.path.getsize(path) + (500 << 20), flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
    Path("/proc/self/clear_refs").write_text("5")
    before, start = status("VmRSS"), time.perf_counter()
    loaded = LOADERS[name](path)
    result = {"seconds": time.perf_counter() - start, "peak": status("VmHWM") - before}
    print(json.dumps({**result, "checksum": sum(zlib.crc32(t.detach().numpy()) for t in loaded.values())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
