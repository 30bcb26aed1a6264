from mk_frontend.chat.abilities import EFFORTS, find_abilities
from mk_frontend.chat.jinja import compile_template

NO_CALLS = {"tools", "calls", "several_calls", "text_with_calls"}
LLAMA = {"no_user", "any_opening", "several_calls", "text_with_calls"}
LACKS = {
    "north": {"text_with_calls"},
    "qwen3.6": {"late_system", "no_user"},
    "qwen3.8": {"late_system", "no_user"},
    "llama-3.1": LLAMA,
    "llama-3.2": LLAMA,
    "r1-distill": NO_CALLS | {"late_system"},
    "plain": NO_CALLS,
    "strict": NO_CALLS | {"system", "late_system", "repeated_roles", "no_user", "any_opening"},
}


def test_what_each_template_cannot_show(name, family):
    can = find_abilities(compile_template(family.template, {"bos_token": "<BOS>"}))
    lacks = {each for each, value in vars(can).items() if not value}
    assert lacks == {"names", *LACKS.get(name, ())}
    assert can.efforts == (("low", "medium", "xhigh") if name == "qwen3.8" else EFFORTS)


def test_a_template_may_show_names():
    source = "{% for m in messages %}{{ m.name }} says {{ m.content }}{% endfor %}"
    assert find_abilities(compile_template(source, {})).names
