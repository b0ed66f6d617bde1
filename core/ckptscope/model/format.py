"""What a kind of container can do. Each module of `formats` declares its own."""

from __future__ import annotations

from typing import Literal, NamedTuple

# `torch.load`, `pickle.load`, `safetensors.torch.load_file` or `torch.jit.load`.
Loader = Literal["torch", "pickle", "safetensors", "jit"]


class Format(NamedTuple):
    """Code outside `formats` asks about these abilities, and never about `name`, which is only for showing."""

    name: str
    # What people load it with; None if it needs the library that wrote it.
    loader: Loader | None = None
    # Which of its pickles `weights_only` reads, if it reads the format at all.
    main_pickle: int | None = None
    # Why default `torch.load` refuses the format, whatever a file holds.
    refusal: str = ""
    # The function that it is written for, where that is not `torch.load` and nothing is wrong with using it.
    own_loader: str = ""
    # The obstacles to a remap and to `mmap=True`, if there are any. A file may add its own.
    no_remap: str = ""
    no_mmap: str = "torch can only map the zip format"
    # What to do about a missing device, where `map_location` is not the answer.
    device_advice: str = ""
    # How many times torch sends each storage to a device.
    device_copies: int = 1

    is_folder: bool = False
    # Its members are files of their own, each with a part of one state dict.
    is_sharded: bool = False
    # Its members belong to several models, so its names are not theirs: each starts with its model's.
    has_components: bool = False
    # Its members are the files of a distributed run's ranks, and its tensors are joined from parts of theirs.
    has_ranks: bool = False
    # Its members stay inside it in a remapped copy.
    is_bundle: bool = False
    # It is a model with its code, rather than weights for one.
    is_program: bool = False
    # Its pickles name classes that exist only inside the archive.
    has_own_classes: bool = False
    # It keeps names and values, but not the containers and classes that held them.
    is_flat: bool = False
    records_devices: bool = True

    @property
    def is_unpickled(self) -> bool:
        """Whether loading it runs Python's unpickler."""
        return self.loader in ("torch", "pickle")
