"""The sizes past which edgecap refuses its input."""

MAX_BEAM = 8
MAX_WORDS = 128  # steps of one search
MAX_REGIONS = 256
MAX_VOCABULARY = 1 << 18
MAX_PIXELS = 128_000_000
MAX_ENCODER_SIDE = 2048
MAX_ENGINE_BYTES = 2 << 30
MAX_OPS = 512
MAX_WORKING_FLOATS = 1 << 26  # all values of a program together, at the most regions and beams
MAX_THREADS = 64
MAX_NEIGHBOURS = 100  # photos whose captions a retrieval engine compares
