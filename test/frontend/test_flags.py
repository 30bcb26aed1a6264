import pytest

from mk_frontend.errors import StartupError
from mk_frontend.flags import as_flags, parse_flags
from mk_frontend.options import Options


def parse(line):
    return parse_flags(["--model-path", "org/model", *line.split()])


def test_defaults():
    flags = parse("")
    assert flags.options == Options("org/model")
    assert flags.server["host"] == "127.0.0.1"
    assert flags.server["served_model_name"] == "org/model"
    assert flags.server["enable_cache_report"]


def test_a_pasted_sglang_command(capsys):
    flags = parse(
        "--tp 1 --page-size=64 --dtype auto --mem-fraction 0.8 --attention-backend fa3 "
        "--disable-cuda-graph --load-format safetensors --base-gpu-id 1 --revision main"
    )
    assert flags.options == Options("org/model", mem_fraction_static=0.8, gpu_id=1)
    assert flags.revision == "main"
    (notice,) = capsys.readouterr().err.splitlines()
    assert "--page-size, --attention-backend, --disable-cuda-graph" in notice


@pytest.mark.parametrize(
    "line",
    [
        "--tp-size 2",
        "--dp-size=4",
        "--enable-lora",
        "--lora-paths a b",
        "--quantization awq",
        "--kv-cache-dtype fp4_e2m1",
        "--speculative-fixed-length --speculative-algorithm none",
        "--speculative-algorithm EAGLE3",
        "--speculative-draft-model-path head",
        "--speculative-fixed-length",
        "--speculative-num-steps 0 --speculative-algorithm EAGLE --speculative-draft-model head",
        "--simulate-accept-length 2 --speculative-algorithm EAGLE --speculative-draft-model head",
        "--simulate-accept-length 2 --load-format dummy",
        "--simulate-expert-pool 20",
        "--grammar-backend outlines",
        "--default-chat-template-kwargs [1]",
        "--config /no/such.yaml",
        "--dtype float16",
        "--load-format pt",
        "--port 70000",
        "--mem-fraction-static nan",
        "--chunked-prefill-size -2",
        "--kv-cache-dtype bf16 --dtype float32",
        "--json-model-override-args {",
        "--context-length 8k",
        "--max-total-tokens",
        "stray",
    ],
)
def test_refused_by_name(line):
    with pytest.raises(StartupError, match=line.replace("=", " ").split()[0]):
        parse(line)


@pytest.mark.parametrize(
    ("lengths", "positions", "notice"),
    [
        ("", 4, ""),
        ("num-steps=2", 3, ""),
        ("num-draft-tokens=6", 6, ""),
        ("num-steps=3 eagle-topk=1 num-draft-tokens=4", 4, ""),
        ("num-steps=2 num-draft-tokens=8", 3, "becomes 3"),
        ("num-steps=5 eagle-topk=8 num-draft-tokens=64", 6, "a chain"),
        ("eagle-topk=4 num-draft-tokens=16", 4, "a chain"),
    ],
)
def test_eagles_lengths_give_one_chain(lengths, positions, notice, capsys):
    words = ["algorithm=eagle", "draft-model-path=head", *lengths.split()]
    options = parse(" ".join(f"--speculative-{word}" for word in words)).options
    assert options.speculative_num_draft_tokens == positions
    said = capsys.readouterr().err
    assert notice in said if notice else not said


def test_a_refused_flag_is_found_among_ignored_ones():
    with pytest.raises(StartupError, match=r"support --enable-lora \("):
        parse("--cuda-graph-bs-decode 1 2 4 --enable-lora --max-prefill-tokens -1")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("--prot", "--port"), ("--context_length", "--context-length"), ("--tp-sise", "--tp-size")],
)
def test_a_mistyped_flag_gets_the_nearest(typed, meant):
    with pytest.raises(StartupError, match=rf"support {typed} \(did you mean {meant}\?\)"):
        parse(f"{typed} 1")


def test_bf16_kv_sets_the_dtype_on_any_device():
    assert parse("--kv-cache-dtype bf16 --device cpu").options.dtype == "bfloat16"
    assert parse("--kv-cache-dtype auto").options.dtype is None


def test_keywords_mean_the_same_as_flags():
    keywords = {"tp_size": 1, "disable_radix_cache": True, "log_requests": False, "revision": None}
    keywords |= {"api_key": "--a b", "default_chat_template_kwargs": {"reasoning": False}}
    flags = parse_flags(as_flags({"model_path": "org/model", **keywords}))
    assert flags.options == Options("org/model", disable_radix_cache=True)
    assert flags.server["api_key"] == "--a b"
    assert flags.server["default_chat_template_kwargs"] == {"reasoning": False}
    assert not flags.server["log_requests"]


def test_the_command_line_overrides_a_config_file(tmp_path):
    config = tmp_path / "server.yaml"
    lines = ["model-path: org/model", "port: 1", "context_length: 99", "enable-metrics: true"]
    config.write_text("\r\n".join(lines), encoding="utf-8-sig")
    flags = parse_flags(["--port", "2", "--config", str(config)])
    assert flags.options == Options("org/model", context_length=99)
    assert (flags.server["port"], flags.server["enable_metrics"]) == (2, True)


@pytest.fixture
def configured(tmp_path):
    def parse_file(content):
        (tmp_path / "server.yaml").write_text(content)
        return parse(f"--config {tmp_path}/server.yaml")

    return parse_file


@pytest.mark.parametrize(
    "text", ["0123456", "1.10", "1e3", "0x1F", "1_000", "12:30", "no", "True", "2026-1-2", ".inf"]
)
def test_a_value_in_a_config_file_is_its_text(configured, text):
    names = ["api-key", "served_model_name", "revision"]
    lists = f"uvicorn-access-log-exclude-prefixes:\n- {text}\nextra-metric-labels:\n  v: {text}\n"
    flags = configured(lists + "".join(f"{name}: {text}\n" for name in names))
    assert flags.server["api_key"] == flags.server["served_model_name"] == flags.revision == text
    assert flags.server["uvicorn_access_log_exclude_prefixes"] == [text]
    assert flags.server["extra_metric_labels"] == {"v": text}


def test_switches_objects_and_blanks_in_a_config_file(configured):
    flags = configured(
        "enable-metrics: yes\nlog-requests: 'False'\nenable-lora: false\nrevision:\nport: 08000\n"
        "preferred-sampling-params: {temperature: 0.50, ignore_eos: true}"
    )
    assert (flags.server["enable_metrics"], flags.server["log_requests"]) == (True, False)
    assert (flags.revision, flags.server["port"]) == (None, 8000)
    assert flags.server["preferred_sampling_params"] == {"temperature": 0.5, "ignore_eos": True}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("tp-size: 2", "--tp-size 2"),
        ("[1", "line 1"),
        ("- 1", "must map"),
        ("", "must map"),
        ("port: [[1]]", "line 1"),
        *((f"api-key: {blank}", "api-key has no") for blank in ["", "''", "~", "[]", "#secret"]),
        ("api_key:\nport: 1", "api-key has no"),
        ("api: null", "api-key has no"),
    ],
)
def test_a_bad_config_file(configured, content, cause):
    with pytest.raises(StartupError, match=cause):
        configured(content)


def test_help_lists_only_what_is_honoured(capsys):
    with pytest.raises(SystemExit):
        parse_flags(["--help"])
    shown = capsys.readouterr().out
    assert "--context-length" in shown
    assert "--tp-size" not in shown
    assert "--attention-backend" not in shown
