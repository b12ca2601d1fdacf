"""Grammars are tested by decoding under them, with the decoder's own fixtures."""

from tests.decoding.conftest import proposers, runner, smaller, template  # noqa: F401
