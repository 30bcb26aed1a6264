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


def test_flags(capsys):
    from sglang.srt.server_args import ServerArgs

    def outcome(flag):
        try:
            parse_flags(["--model-path", "org/model", f"{flag}=-5"])
        except StartupError as error:
            if f"does not support {flag} " in str(error):
                return "refused"
            return "works with this value only" if "is not supported" in str(error) else "works"
        return "ignored" if flag in capsys.readouterr().err else "works"

    parser = argparse.ArgumentParser(add_help=False)
    ServerArgs.add_cli_args(parser)
    spellings = {action.option_strings[0]: action.option_strings for action in parser._actions}
    rows = table("Flags")
    assert {flag: outcome(flag) for flag in spellings} == documented(rows, spellings)
    for entry in rows:
        if " " in entry:
            flag, value = entry.split()
            for spelling in spellings[flag]:
                parse_flags(["--model-path", "org/model", spelling, value])


def test_routes(smol):
    from sglang.srt.entrypoints.http_server import app

    def outcome(path):
        # No route takes this method, so nothing is run.
        answer = requests.request("TRACE", smol.url + re.sub(r"{.*}", "x", path))
        return "refused" if "does not support" in answer.text else "works"

    paths = {"/metrics", "/v1/loads", *(getattr(route, "path", "/") for route in app.routes)}
    assert {path: outcome(path) for path in paths} == documented(table("Routes"), paths)


def is_refused(name, **fields):
    from sglang.srt.managers.io_struct import GenerateReqInput

    request = GenerateReqInput(text="Hi")
    vars(request).update(fields)
    try:
        validation.check_request(request)
    except (ValueError, TypeError, AttributeError) as error:  # Past the gate, 2 has the wrong type.
        return f"does not support {name}" in str(error)
    return False


@pytest.mark.parametrize("heading", ["Sampling parameters", "Request fields"])
def test_parameters(heading):
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    if heading == "Request fields":
        names = [field.name for field in dataclasses.fields(GenerateReqInput)]
        refused = {name for name in names if is_refused(name, **{name: 2})}
    else:
        names = [n for n in SamplingParams.__struct_fields__ if not NOT_PARAMETERS.fullmatch(n)]
        refused = {name for name in names if is_refused(name, sampling_params={name: 2})}
    statuses = documented(table(heading), names)
    assert refused == {name for name in names if statuses[name] == "refused"}
