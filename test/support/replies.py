"""The names of the fields and metrics that a server gives, to compare one release with another."""

from prometheus_client.parser import text_string_to_metric_families

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 1, "logprob_start_len": 0}
GREEDY = {"temperature": 0}
BODIES = {
    "/generate": {"text": "Hi you", "sampling_params": GREEDY | {"max_new_tokens": 2}, **LOGPROBS},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2, "logprobs": 1, **GREEDY},
    "/v1/chat/completions": CHAT | GREEDY | {"logprobs": True, "top_logprobs": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16, **GREEDY},
    "/v1/messages": CHAT | GREEDY,
    "/v1/messages/count_tokens": CHAT,
    "/v1/tokenize": {"prompt": "Hi"},
    "/v1/detokenize": {"tokens": [1]},
}
READ = ["/server_info", "/model_info", "/v1/models", "/v1/loads"]


def observed_names(server):
    model = {"model": server.get("/v1/models").json()["data"][0]["id"]}
    bodies = {route: body | model if "/v1/" in route else body for route, body in BODIES.items()}
    replies = {route: server.post(route, body) for route, body in bodies.items()}
    replies |= {route: server.get(route) for route in READ}
    assert all(replies.values()), [reply.text for reply in replies.values() if not reply.ok]
    names = {route: set(_paths(reply.json())) for route, reply in replies.items()}
    metrics = text_string_to_metric_families(server.get("/metrics").text)
    return names | {"/metrics": {metric.name for metric in metrics}}


def _paths(value, prefix=""):
    if isinstance(value, list):
        for each in value:
            yield from _paths(each, prefix)
    elif isinstance(value, dict) and prefix != "choices.logprobs.top_logprobs.":  # Keyed by token.
        for name, each in value.items():
            yield prefix + name
            yield from _paths(each, f"{prefix}{name}.")
