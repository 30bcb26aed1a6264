"""Seeded properties of every format. The models' real chat templates write the outputs."""

import json
import random
import re
import sys

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from mk_frontend.chat.formats.source import Source
from mk_frontend.chat.parser import OutputFormat, Tools
from mk_frontend.chat.parser_choice import parsers_for
from support.chat_families import CALLING, FAMILIES
from support.parsing import gather, parse, random_chunks

END_OF_TURN = re.compile(r"(<\|END_OF_TURN_TOKEN\|>|<\|im_end\|>\n|<\|eot_id\|>)\Z")

MARKERS = """<|START_THINKING|> <|END_THINKING|> <|START_TEXT|> <|END_TEXT|> <|START_ACTION|>
<|END_ACTION|> <think> </think> <tool_call> </tool_call> <function=write> </function>
<parameter=body> </parameter> <|python_tag|>""".split()  # noqa: SIM905
PIECES = [
    *MARKERS,
    *"a<>\"'\\{}[],:;é🙂 \n\n\n\t",
    "<|",
    "\r\n",
    '"name"',
    "null",
    "\n</parameter>\n",
]
# Passages that no reader could tell from the format's own.
DELIMITS_THINKING = re.compile(
    r"^(<think>|<\|START_THINKING)|\n</think>|(</think>|<\|END_THINKING\|>)(?![ \"',:;])"
)
ENDS_A_VALUE = re.compile(r"(^|\n)</parameter>[ \t\r]*\n\s*(<parameter=|</function>)")
ENDS_TEXT = re.compile(
    r'^<think>|<function=write>\s*(<parameter=|</function>)|<\|END_TEXT\|>\s*<\|START|ACTION\|>\s*\[\s*{"'
)

SCHEMA = {
    "type": "object",
    "properties": {
        "body": {"type": "string"},
        "lines": {"type": "integer"},
        "force": {"type": "boolean"},
        "edits": {"$ref": "#/$defs/Edits"},
        "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    },
    "$defs": {"Edits": {"type": "array", "items": {"type": "object"}}},
}
TOOLS = Tools({"write": SCHEMA})
OFFERED = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "Go on."}


def words(rng, without):
    while True:
        text = "".join(rng.choices(PIECES, k=rng.choice([1, 3, 8, 8, 60])))
        if text.strip() and not without.search(text.strip()):
            return text


def random_arguments(rng):
    values = {
        "body": rng.choice(["", *[words(rng, ENDS_A_VALUE)] * 5]),
        "lines": rng.randrange(-5, 500),
        "force": rng.random() < 0.5,
        "edits": [{words(rng, ENDS_A_VALUE): [words(rng, ENDS_A_VALUE), None]}],
        "limit": rng.choice([None, 0.25]),
    }
    return dict(rng.sample(list(values.items()), rng.randrange(len(values))))


class Family:
    def __init__(self, name):
        self.name = name
        self.template = FAMILIES[name].template
        self.format = OutputFormat(**parsers_for(self.template), template=self.template)
        self.prompt = self.render([QUESTION], add_generation_prompt=True)

    def render(self, messages, **options):
        options |= {"chat_template": self.template, "tools": OFFERED, "date_string": "1 May 2026"}
        return render_jinja_template([messages], **options)[0][0]

    def parser(self):
        return self.format.parser(TOOLS, self.prompt)

    def random_answer(self, rng):
        """Within what the template can write: most trim text, and two drop it beside a call."""
        is_llama = self.name.startswith("llama")
        calls = [
            ("write", random_arguments(rng)) for _ in range(rng.randrange(2 if is_llama else 4))
        ]
        has_text = not calls or (rng.random() < 0.6 and self.name != "north" and not is_llama)
        reasoning = words(rng, DELIMITS_THINKING) if self.format.thinks(self.prompt) else ""
        text = words(rng, ENDS_TEXT) if has_text else ""
        if self.name in ("qwen3", "qwen3-thinking"):
            return reasoning.strip("\n"), text.lstrip("\n"), calls
        if self.name in ("north", "qwen3-instruct"):
            return reasoning, text, calls
        return reasoning.strip(), text.strip(), calls

    def output(self, *answer):
        whole = self.render([QUESTION, as_message(*answer)])
        assert whole.startswith(self.prompt)
        return END_OF_TURN.sub("", whole.removeprefix(self.prompt))


def as_message(reasoning, text, calls):
    message = {"role": "assistant", "reasoning_content": reasoning, "content": text}
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    tool_calls = [{"id": str(n), "function": function} for n, function in enumerate(functions)]
    return message | ({"tool_calls": tool_calls} if calls else {})


def decoded(answer):
    calls = [(name, json.loads(arguments)) for name, arguments in answer.calls]
    return answer.reasoning, answer.text, calls


@pytest.fixture(params=[name for name in CALLING if name != "stand-in"])
def family(request):
    return Family(request.param)


def test_what_is_parsed_is_what_was_written_and_extends_the_prompt_when_sent_back(family):
    rng = random.Random(0)
    for _ in range(150):
        written = family.random_answer(rng)
        output = family.output(*written)
        answer = parse(family.parser(), random_chunks(rng, output))
        assert decoded(answer) == written and not answer.unfinished, output
        assert answer == parse(family.parser(), [output])

        results = [
            {"role": "tool", "tool_call_id": str(n), "content": "Done."}
            for n in range(len(answer.calls))
        ]
        following = family.render([QUESTION, as_message(*decoded(answer)), *results])
        assert following.startswith(family.prompt + output)


def test_a_call_that_is_cut_off_anywhere_is_whole_or_not_json(family):
    rng = random.Random(1)
    unfinished = 0
    for _ in range(25):
        written = family.random_answer(rng)
        output = family.output(*written)
        for end in rng.choices(range(len(output)), k=12):
            answer = parse(family.parser(), [output[:end]], cut_off=True)
            for index, (name, arguments) in enumerate(answer.calls):
                if index in answer.unfinished:
                    unfinished += 1
                    with pytest.raises(ValueError):
                        json.loads(arguments)
                else:
                    assert (name, json.loads(arguments)) == written[2][index]
    assert unfinished > 10


def test_damaged_output_gives_one_answer_however_it_is_split(family):
    rng = random.Random(2)
    for _ in range(100):
        output = family.output(*family.random_answer(rng))
        for junk in rng.choices(PIECES, k=rng.randrange(1, 5)):
            at = rng.randrange(len(output))
            output = output[:at] + junk + output[at + rng.choice([0, 1, 12]) :]
        output = output[: rng.choice([None, rng.randrange(len(output))])]
        cut_off = rng.random() < 0.5
        answer = parse(family.parser(), [output], cut_off)
        assert parse(family.parser(), random_chunks(rng, output), cut_off) == answer, output


@pytest.mark.parametrize("name", ["body", "edits"])
def test_a_long_argument_streams(family, name):
    long = "one two " * 100
    value = long + "STOP" if name == "body" else [{"old": long + "STOP"}]
    output = family.output(
        "Hm." * family.format.thinks(family.prompt), "", [("write", {name: value})]
    )
    ((_, arguments),) = gather(family.parser().feed(output.partition("STOP")[0])).calls
    assert arguments.endswith(long)


REPEATED = [
    "\n",
    "<",
    '<tool_call>{"a": ["',
    '<tool_call>{"a": ["\\"',
    '<|python_tag|>{"name": [',
    "<tool_call>\n<function=write>",
    "\n</parameter> ",
    "<|END_TEXT|> ",
    '<|START_ACTION|>[{"a": ',
]


@pytest.mark.parametrize("calls", ["cohere_command4", "qwen", "qwen3_coder", "llama3"])
def test_the_work_is_linear_in_the_output(calls, monkeypatch):
    """Counts the characters that are read, since time is no steady measure."""
    between, read = Source.between, []
    monkeypatch.setattr(Source, "between", lambda *args: read.append(between(*args)) or read[-1])
    reasoning = calls if calls == "cohere_command4" else "qwen3"

    def work(output, size):
        read.clear()
        chunks = [output[at : at + size] for at in range(0, len(output), size)]
        parse(OutputFormat(reasoning, calls, "").parser(TOOLS, ""), chunks)
        return sum(map(len, read))

    for opening in ("", "<think>", "<|START_TEXT|>", "<function=write>\n<parameter=edits>\n"):
        for piece in REPEATED:
            short, long = (opening + piece * (length // len(piece)) for length in (600, 1200))
            for size in (7, sys.maxsize):
                assert work(long, size) < 2.8 * work(short, size), (opening, piece)
