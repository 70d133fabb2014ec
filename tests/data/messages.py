"""Builds chat messages for the tests' rows."""


def make_user_message(content, **fields):
    return {"role": "user", "content": content, **fields}


def make_assistant_message(content, **fields):
    return {"role": "assistant", "content": content, **fields}
