"""A call's arguments, for the replies that must give them as an object and not as text."""

import orjson

from mk_frontend.chat.answer import Block
from mk_frontend.chat.arguments import as_object
from mk_frontend.chat.conversation import Json


def call_input(call: Block) -> Json | orjson.Fragment:
    """Broken JSON is wrapped, so that the client cannot take it for a call without arguments."""
    if not call.is_closed:  # The reply says so in its stop reason or status.
        return {}
    if as_object(call.text) is None:
        return {"INVALID_JSON": call.text}
    return orjson.Fragment(call.text)  # As written, since orjson refuses integers beyond 64 bits.
