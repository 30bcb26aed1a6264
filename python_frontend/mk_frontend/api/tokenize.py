"""`/tokenize` with `messages`: the ids that `/v1/chat/completions` would give the model."""

from mk_frontend.api.chat_completions.request import read_request
from mk_frontend.api.fields import optional
from mk_frontend.api.model import Model
from mk_frontend.chat.conversation import Json
from mk_frontend.tokenizer import max_length


def tokenize_chat(body: Json, model: Model, context: int) -> Json:
    if body.get("prompt") is not None:
        raise ValueError("Exactly one of 'prompt' or 'messages' must be provided.")
    chat, _ = read_request(body)
    if (opens_answer := optional(body, "add_generation_prompt", bool)) is None:
        ids = model.prompt(chat).ids
    elif chat.prefill and not opens_answer:
        raise ValueError("continue_final_message needs add_generation_prompt.")
    else:
        framed = bool(optional(body, "add_special_tokens", bool))
        ids = model.prompts.build(chat, opens_answer, framed).ids
    return {
        "tokens": list(ids),
        "count": len(ids),
        "max_model_len": max_length(model.tokenizer, context),
    }
