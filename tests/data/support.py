"""Shorthands for the readers' tests."""

import json

from hypothesis import HealthCheck, settings

from specflow.chat.messages import BadRow
from specflow.data.readers import Source, read_chats


def read(path, **settings):
    return list(read_chats([Source(path=str(path), **settings)], seed=0))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def prompts(rows):
    """Each row's first message, or None for a bad row."""
    return [None if isinstance(row, BadRow) else row.messages[0]["content"] for row in rows]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


# For property-based tests of the readers.
seeded_examples = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
