"""A language model's input: a text, or a conversation for the model's chat template."""

from typing import Any

from layerscope.errors import InputError

type Messages = list[dict[str, Any]]
type Input = str | Messages


def as_input(value: Any, where: str) -> Input:
    """Anything else that has structure is refused, since its printed form is not what was meant."""
    if not isinstance(value, list | dict):
        return str(value)
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return value
    raise InputError(
        f"{where}: expected a text, or a list of chat messages with `role` and `content`, and "
        f"found {str(value)[:60]}."
    )


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict) and "role" in value and bool({"content", "tool_calls"} & {*value})
    )


def opening(given: Input) -> str:
    """The first words, on one line. Conversations often share their system message."""
    if not isinstance(given, str):
        spoken = [message for message in given if message["role"] != "system"] or given
        given = str(spoken[0].get("content", ""))
    return " ".join(given[:40].split())
