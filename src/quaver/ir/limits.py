"""The most that a model may ask for. Each limit is far above what real networks need."""

LARGEST_SIZE = 2**31 - 1  # of one axis
LARGEST_TENSOR = 2**35  # bytes
LARGEST_RANK = 32
MOST_NODES = 1_000_000  # with every function call expanded
DEEPEST_NESTING = 32  # of subgraphs and function calls
LONGEST_FORMULA = 20_000  # characters in one symbolic size
LARGEST_WINDOW = 2**20  # taps of one convolution or pooling
