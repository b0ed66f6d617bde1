"""Bounds on what a file may ask of us. `docs/formats.md` lists them."""

MIB = 1 << 20
GIB = 1 << 30

PICKLE_BYTES = 2 * GIB
PICKLE_OPERATIONS = 50_000_000
PICKLE_STACK = 4_000_000
KEY_PARTS = 1_000
CLASSES = 20_000
NESTING = 400
CONTAINERS_DEEP = 4
DIMENSIONS = 64
NAME_CHARACTERS = 256 * MIB
RECORDS = 5_000_000
RANKS = 100_000
METADATA_BYTES = 256 * MIB

# Past the floor, what is inflated whole may be at most this many times its packed size.
INFLATE_RATIO = 100
INFLATE_FLOOR_IN_MEMORY = 16 * MIB
INFLATE_FLOOR_ON_DISK = GIB
