"""Refusals. Each message names the cause and, where there is one, the cure."""


class QuaverError(Exception):
    """Base of every refusal."""


class ModelError(QuaverError):
    """The model is malformed, or uses something that Quaver does not support."""


class InputError(QuaverError):
    """A feed does not fit the model."""
