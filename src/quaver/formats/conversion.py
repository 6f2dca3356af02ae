"""The former home of `load_integer`, which cli/options.py still imports from."""

from quaver.formats import load_integer as load_integer
