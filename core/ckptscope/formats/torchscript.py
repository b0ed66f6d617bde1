"""TorchScript, the archives of C++'s `torch::save`, and PyTorch Mobile's `.ptl`."""

from __future__ import annotations

from ckptscope.checkpoint import Checkpoint
from ckptscope.formats._members import adopt, open_member
from ckptscope.formats._probe import Probe
from ckptscope.formats._torch_archive import TorchArchive, pickle_root

ORDER = 40


def read(probe: Probe) -> Checkpoint | None:
    root = pickle_root(probe.archive)
    if root is None or probe.archive is None or root + "constants.pkl" not in probe.archive.records:
        return None
    mobile = root + "bytecode.pkl" in probe.archive.records
    archive = TorchArchive(probe, probe.archive, root, "mobile" if mobile else "torchscript")
    checkpoint = archive.checkpoint
    for name in archive.names(lambda name: name.endswith(".pkl") and "/" not in name):
        stem = name.removesuffix(".pkl")
        document = archive.read_pickle(name, archive.folder("constants/" if stem == "bytecode" else f"{stem}/"))
        if stem == "data":
            checkpoint.root = document.root
        elif stem == "constants" and document.root:
            checkpoint.extras["CONSTANTS"] = document.root
    for name in archive.names(lambda name: name.startswith("code/") and name.endswith(".py")):
        archive.read_code(name)
    for name in archive.names(lambda name: name.startswith("extra/")):
        if member := open_member(probe, probe.archive.open(root + name)):
            adopt(checkpoint, name, member)
    if mobile:
        checkpoint.no_remap = (
            "A PyTorch Mobile (.ptl) archive cannot be remapped; remap the TorchScript file that it was "
            "made from, or export its weights."
        )
    else:
        checkpoint.rewrite = archive.rewrite
    archive.finish()
    for storage in archive.folder("traced_inputs/").storages.values():
        storage.nbytes = storage.present  # torch records the example inputs' shapes, but not their data.
    return checkpoint
