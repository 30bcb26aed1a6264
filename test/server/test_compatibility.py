"""The tables of docs/sglang.md, against everything that SGLang has and what we do with it."""

import argparse
import dataclasses
import re
from fnmatch import fnmatchcase

import pytest
import requests

from mk_frontend.errors import StartupError
from mk_frontend.flags import parse_flags
from mk_frontend.http import validation
from support.servers import REPOSITORY

PAGE = (REPOSITORY / "docs" / "sglang.md").read_text()
# SGLang fills these in itself.
NOT_PARAMETERS = re.compile(r"stop_.*(strs|max_len)|is_normalized|ebnf_full_assistant")
# Valid values, where neither SGLang's default nor 1 is one.
FLAG_VALUES = {
    "--default-chat-template-kwargs": "{}", "--device": "cpu", "--extra-metric-labels": "{}",
    "--log-level-http": "info", "--preferred-sampling-params": "{}", "--quantization": "fp8",
    "--speculative-algorithm": "NGRAM",
}  # fmt: skip
EAGLE = ["--speculative-algorithm=EAGLE", "--speculative-draft-model-path=org/head"]
# A value of the field's own type that does not switch it off. The others get 2.
VALUES = {
    "custom_labels": {"a": "b"}, "custom_params": {"a": 1}, "external_trace_header": {"a": "b"},
    "input_ids": [1], "logit_bias": {"1": 1.0}, "sampling_params": {"n": 1},
    "stop_token_ids": [1], "token_ids_logprob": [1],
    **dict.fromkeys(["min_p", "top_p", "repetition_penalty"], 0.5),
    **dict.fromkeys(["cache_salt", "conversation_id", "extra_key", "rid", "routing_key"], "a"),
    **dict.fromkeys(["session_id", "text", "stop", "stop_regex", "regex", "ebnf"], "a"),
    **dict.fromkeys(["json_schema", "structural_tag"], "{}"),
    **dict.fromkeys(["ignore_eos", "no_stop_trim", "skip_special_tokens"], True),
    "spaces_between_special_tokens": True,
}  # fmt: skip


def table(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| ([a-z ]+) \| (.*) \|$", section, re.MULTILINE)
    return {entry: status for status, cell in rows for entry in re.findall(r"`(.+?)`", cell)}


def documented(rows, names):
    """The status of each name. Every entry of the table must stand for some name."""

    def matches(name, entry):
        return fnmatchcase(name, entry.split()[0])

    assert [entry for entry in rows if not any(matches(name, entry) for name in names)] == []
    return {
        name: next((rows[entry] for entry in rows if matches(name, entry)), "refused")
        for name in names
    }


def test_flags(capsys, tmp_path):
    from sglang.srt.server_args import ServerArgs

    (tmp_path / "flags.yaml").write_text("port: 1")
    rows = table("Flags")
    values = FLAG_VALUES | {"--config": tmp_path / "flags.yaml"}
    values |= {entry.split()[0]: "other" for entry in rows if " " in entry}

    def outcome(flag, action):
        default = action.default if type(action.default) in (int, float, str) else 1
        word = flag if action.nargs == 0 else f"{flag}={values.get(flag, default)}"
        try:
            needed = EAGLE if re.match("--speculative-(draft-model|eagle|num-steps)", flag) else []
            parse_flags(["--model-path", "org/model", *needed, word])
        except StartupError as error:
            if str(error).startswith(f"This server does not support {flag} ("):
                return "refused"
            if str(error).startswith(f"{flag} other is not supported: it must be"):
                return "works with this value only"
            raise
        return "ignored" if flag in capsys.readouterr().err else "works"

    parser = argparse.ArgumentParser(add_help=False)
    ServerArgs.add_cli_args(parser)
    actions = {action.option_strings[0]: action for action in parser._actions}
    assert {flag: outcome(flag, actions[flag]) for flag in actions} == documented(rows, actions)
    for entry in rows:
        if " " in entry:
            flag, value = entry.split()
            for spelling in actions[flag].option_strings:
                parse_flags(["--model-path", "org/model", spelling, value])


def test_routes(smol):
    from sglang.srt.entrypoints.http_server import app

    def outcome(path):
        # No route takes this method, so nothing is run.
        answer = requests.request("TRACE", smol.url + re.sub(r"{.*}", "x", path))
        if answer.status_code == 404 and "does not support" in answer.text:
            return "refused"
        return "works" if answer.status_code == 405 else answer.text

    paths = {"/metrics", "/v1/loads", *(getattr(route, "path", "/") for route in app.routes)}
    assert {path: outcome(path) for path in paths} == documented(table("Routes"), paths)


def is_refused(name, **fields):
    from sglang.srt.managers.io_struct import GenerateReqInput

    request = GenerateReqInput(text=None if name == "input_ids" else "Hi")
    vars(request).update(fields)
    try:
        validation.check_request(request)
    except ValueError as error:
        if f"does not support {name}" not in str(error):
            raise
        return True
    return False


@pytest.mark.parametrize("heading", ["Sampling parameters", "Request fields"])
def test_parameters(heading):
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    if heading == "Request fields":
        names = [field.name for field in dataclasses.fields(GenerateReqInput)]
        refused = {name for name in names if is_refused(name, **{name: VALUES.get(name, 2)})}
    else:
        names = [n for n in SamplingParams.__struct_fields__ if not NOT_PARAMETERS.fullmatch(n)]
        refused = {n for n in names if is_refused(n, sampling_params={n: VALUES.get(n, 2)})}
    statuses = documented(table(heading), names)
    assert refused == {name for name in names if statuses[name] == "refused"}
