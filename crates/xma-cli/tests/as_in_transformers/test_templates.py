from pathlib import Path

import pytest

SYSTEM, PROMPT = "Be brief.", ' \x1cit\'s a<b & é "😀"\x7f\r\nsecond\u2028line \n'
TEMPLATES = Path(__file__).with_name("templates.jinja").read_text(encoding="utf-8").split("\n\n")
TEMPLATES += [
    "  {% if true %}\r\n a\r\n\t{% endif %}\rb\n  {{ 'c\r\nd' }}\n {# e #}\n {%+ if true -%}\n f{% endif %}\n\n"
]
TEMPLATES += ["a\xa0{{\xa0'b\xa0'\u2003}}\xa0\n\xa0{%\xa0if\xa0true\xa0-%}\xa0c\xa0{#\xa0#}{% endif %}\xa0"]


def assert_same_chat(checkpoint):
    [ours] = checkpoint.ours([PROMPT], "--chat", f"--system={SYSTEM}")
    theirs, decode = checkpoint.their_chat(PROMPT, SYSTEM), checkpoint.their_tokenizer().decode
    assert decode(ours["prompt_tokens"]) == decode(theirs)
    assert ours["prompt_tokens"] == theirs


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_template_gives_the_same_text(checkpoint, template):
    checkpoint.write("tokenizer_config.json", {"chat_template": template})
    assert_same_chat(checkpoint)


LISTED = {"chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": LISTED, "chat_template.json": {"chat_template": "processor"}},
        {"tokenizer_config.json": {"chat_template": {"default": "by name"}}},
        {"tokenizer_config.json": LISTED, "chat_template.jinja": "own\r\nfile\r\n"},
        {"chat_template.jinja": "own", "additional_chat_templates/rag.jinja": "rag"},
        {"chat_template.jinja": "own", "additional_chat_templates/default.jinja": "named"},
    ],
)
def test_the_same_template_is_chosen(checkpoint, files):
    for name, contents in files.items():
        checkpoint.write(name, contents)
    assert_same_chat(checkpoint)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"chat_template.json": {"chat_template": "processor"}}, "chat_template.json"),
        ({"tokenizer_config.json": LISTED, "additional_chat_templates/rag.jinja": "rag"}, "default.jinja"),
        ({"tokenizer_config.json": {"chat_template": LISTED["chat_template"][:1]}}, '"default"'),
    ],
)
def test_neither_finds_a_template(checkpoint, files, cause):
    for name, contents in files.items():
        checkpoint.write(name, contents)
    with pytest.raises(ValueError, match="template"):
        checkpoint.their_chat("hi")
    assert cause in checkpoint.refusal("--chat")


def test_an_empty_template_is_named(checkpoint):
    checkpoint.write("chat_template.jinja", "")
    assert "chat_template.jinja has a chat template that failed: it gave no text" in checkpoint.refusal("--chat")


def repeat(start, step, end="{{ ns.x }}", times=200):
    loop = f"{{% for _ in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{end}"


GREEDY = [
    "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
    "{% for i in range(9999) %}{% for j in range(9999) %}{{ i % 1.5 }}{{ strftime_now('%c') }}{% endfor %}{% endfor %}",
    "{% for i in range(30000) %}" + "x" * 1000 + "{% endfor %}",
    "{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(1) }}",
    "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}",
    "{{ 'x' * 30000000 }}",
    "{{ ([0] * 90000000) | length }}",
    "{{ [[0] * 90000000] * 90000000 == [[0] * 90000000] * 90000000 }}",
    "{{ ['x' * 900000] * 90000 }}",
    "{{ '%2000000000s' % 'x' }}",
    "{{ '{:>2000000000}'.format('x') }}",
    "{{ ('{0}' * 90000).format('x' * 900000) }}",
    "{{ [[1]] | tojson(indent=2000000000) }}",
    "{{ 'a\nb' | indent(2000000000) }}",
    "{{ 'a' | center(2000000000) }}",
    "{{ ('x' * 900000).replace('x', 'y' * 900000) }}",
    "{{ range(90000) | join('x' * 900000) }}",
    "{{ [1] | batch(2000000000, 0) | list }}",
    repeat("'x'", "ns.x ~ ns.x"),
    repeat("'x'", "ns.x + ns.x"),
    repeat("[1]", "ns.x + ns.x"),
    repeat("[1]", "[ns.x, ns.x]"),
    repeat("1", "dict(a=ns.x, b=ns.x)", end="{{ ns.x == ns.x }}"),
    repeat("1", "[ns.x]", times=90000),
    repeat("1", "ns", end="{{ ns }}", times=1),
    repeat("'x' * 500000", "ns.x.strip('y').title()", times=90000),
    repeat("'x ' * 250000", "(ns.x.split() | tojson) and ns.x", times=90000),
    "{{ a" + " + a" * 100000 + " }}",
    "{{ " + "(" * 900 + "1" + ")" * 900 + " }}",
    "{% if a %}" + "{% elif a %}" * 50000 + "{% endif %}",
    "x" * 30_000_000,
]


@pytest.mark.parametrize("template", GREEDY, ids=range(len(GREEDY)))
def test_a_template_past_a_limit_is_refused_quickly(checkpoint, template):
    resource = pytest.importorskip("resource")
    checkpoint.write("chat_template.jinja", template)
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    message = checkpoint.refusal("--chat")
    # The command's own time, which other work on the machine does not add to. This is an unoptimised build.
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 2
    assert "chat_template.jinja" in message and "limit" in message


def test_the_limits_grow_with_the_messages(checkpoint):
    template = "{% for m in messages %}{% for c in m.content %}{% endfor %}{{ (m.content * 12) | length }}{% endfor %}"
    checkpoint.write("chat_template.jinja", template)
    [ours] = checkpoint.ours(["a" * 100_000], "--chat")
    assert ours["prompt_tokens"] == checkpoint.their_chat("a" * 100_000)
