"""`--allow-auto-truncate`, `--preferred-sampling-params`, and a misleading `tokenizer_class`."""

import json

import pytest
from tokenizers import Tokenizer

from support.faulty_server import faulty_server, write_model

CONTEXT = 128
PREFERRED = {"max_new_tokens": 5, "min_new_tokens": 3, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("defaults"))
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    flags = ["--context-length", CONTEXT, "--allow-auto-truncate"]
    with faulty_server(folder, *flags, "--preferred-sampling-params", json.dumps(PREFERRED)) as s:
        yield s


def test_preferred_parameters_fill_in_what_a_request_leaves_out(server):
    def ids(**sampling):
        return server.generate(text="Hi", sampling_params=sampling)["output_ids"]

    assert len(ids()) == 5
    assert ids() == ids(max_new_tokens=None) == ids(max_new_tokens=9)[:5]
    assert [len(each["output_ids"]) for each in server.generate(text=["a", "b"])] == [5, 5]
    assert server.get("/health").ok


@pytest.mark.parametrize(("prompt", "kept", "output"), [(300, 127, 1), (100, 100, 28), (9, 9, 50)])
def test_a_long_request_is_cut_to_fit(server, prompt, kept, output):
    ids = list(range(4, 4 + prompt))
    sampling = {"max_new_tokens": 50}
    answer = server.generate(input_ids=ids, sampling_params=sampling, return_prompt_token_ids=True)
    assert (answer["prompt_token_ids"], len(answer["output_ids"])) == (ids[:kept], output)


def test_every_process_reads_tokenizer_json_as_it_is(server):
    tokenizer = Tokenizer.from_file(str(server.folder / "tokenizer.json"))
    space = tokenizer.encode(" ").ids[0]
    sampling = {"logit_bias": {space: 100}, "stop": "   ", "no_stop_trim": True}
    answer = server.generate(text="a é", sampling_params=sampling, return_prompt_token_ids=True)
    assert answer["prompt_token_ids"] == tokenizer.encode("a é").ids
    assert (answer["output_ids"], answer["text"]) == ([space] * 3, "   ")


def test_preferred_parameters_that_no_request_could_use_stop_the_start(tmp_path):
    flags = ["--preferred-sampling-params", '{"temperature": "hot"}']
    with faulty_server(write_model(tmp_path), *flags, ready=False) as server:
        assert server.exit_status() == 1
    assert "--preferred-sampling-params: temperature" in server.log.read_text().splitlines()[-1]
