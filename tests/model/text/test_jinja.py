"""Compares the template language with Jinja, as Transformers sets it up."""

import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.model.text.text_probe import Refused

MESSAGES = [{"role": "user", "content": "hi"}]
DATA = {
    "text": " \u3000Größe <5> & 'ok',\r\n\n🦉 it's-so\x1c ",
    "numbers": [3, -1, 2, 10],
    "floats": [1.0, -0.0, 0.1, 1e-4, 1.5e-5, 1e15, 1e16, 123456.789e100, 2**64 - 1, -(10**30)],
    "odd": ['"', "'\"", "\\", "\x00\x08\x0c\x7f\xa0\u200b\u2028\U000e0001é🦉", None, True, [], {}],
    "table": {"zone": 1, "Area": {"b": [1, [2]], "a": None}, "items": "key"},
    "rows": [{"n": "b", "v": {"x": 2}}, {"n": "A", "v": {"x": 1}}, {"n": "a"}],
}

EXPRESSIONS = r"""
text; numbers; floats; odd; table; (1,); (1, 'a'); (); none; missing; {1: 2, 'a': {'b': ()}}; 1_000; 1e3
floats | tojson; odd | tojson; table | tojson(indent=2); odd | tojson(ensure_ascii=true, indent='\t')
table | tojson(separators=(',', ':'), sort_keys=true); {1: 2, none: 3} | tojson; text | tojson(indent=0)
'a' "b" '\n\t\\\'\x41\u00e9\U0001F989\101\q'; 1 + 2 * 3 - 4; 7 // -2; -7 % 3; 7.5 // 2; -7.5 % 2; 6 / 3
2 ** 10; 2 ** -1; -2 ** 2; 2 ** 3 ** 2; true + 1; 'a' ~ 1 + 'b' ~ none ~ missing; 'ab' * 2; 2 * [1]; 'a' * -1
numbers + [0]; 1 < 2 < 3; 3 > 2 > 2; 1 == 1.0; 'a' < 'b'; [1, 2] < [1, 3]; (1,) == [1]; table == table | items
0 or '' or 'x'; 1 and []; not 1 == 2; 'a' if 0 else 'b' if 1 else 'c'; 'a' if false; -1 | abs; 1 - -1
'ö' in text; 'zone' not in table; 2 in numbers; 1 in missing; missing == missing; missing == none
text[2]; text[-2]; text[2:7]; text[::-1]; text[99]; numbers[1:]; numbers[:-1]; numbers[3:0:-2]; numbers[-9:9]
table.zone; table['items']; table.Area.b.1.0; table.absent; table.items() | list; none.x; numbers.x; text.x
table.get('zone'); table.get('x'); table.get('x', 5); table.keys() | list; table.values() | list
rows[0]['items'] is defined; text.strip(); text.lstrip(' \u3000G'); text.rstrip(); text.split()
text.split(None, 1); text.split('\n'); text.split(' ', 2); text.rsplit(' ', 2); text.rsplit(None, 1)
''.split(','); text.splitlines()
text.splitlines(true); text.upper(); text.lower(); text.title(); 'éA b'.capitalize()
text.startswith(('x', ' ')); text.endswith('o'); text.replace(' ', '_', 2); text.find('🦉'); text.rfind('x')
text.count('o'); ', '.join(table); '12'.isdigit(); 'a1'.isalpha(); 'a1'.isalnum(); ''.isspace()
'abc'.removeprefix('ab'); 'abc'.removesuffix('x'); '{} {{a}} {b}'.format(1, b=[2]); '{1}{0}'.format('a', 'b')
'%s is %d%%' % ('a', 5); '%s' % table.zone; '%s-%s' | format(1, none); text | trim; none | trim; text | title
text | length; table | count; missing | length; text | e; text | safe; text | replace('o', 0); text | reverse
text | indent; text | indent(2, true); text | indent('> ', blank=true); text | first; table | last; [] | first
missing | default('x'); '' | d('x'); '' | default('x', true); missing | default; 5 | string + 'a'; 'ab' | list
'12' | int; '1.9' | int; 'x' | int(7); none | int; 2.9 | int; '1.5' | float; 'x' | float; numbers | sum
numbers | sort; numbers | sort(reverse=true); rows | sort(attribute='n'); table | dictsort; numbers | max
{'a': 2, 'b': 1} | dictsort(by='value'); rows | min(attribute='n'); numbers | reverse | list; numbers | join
rows | join('/', attribute='n'); rows | map(attribute='n') | unique | list; numbers | map('string') | list
rows | map(attribute='v', default=0) | list; rows[:2] | map(attribute='v.x') | list; odd | select | list
numbers | reject('odd') | list; numbers | select('>', 2) | list; rows | selectattr('v') | list
rows | rejectattr('n', 'in', ['a', 'b']) | list; none | selectattr('a') | list; missing | items | list
'yes' if [] | select else 'no'; range(3) | list; range(9, 0, -4) | list; dict(a=1); dict(table, zone=2)
namespace(a=1).a; 6 is divisibleby 3; 1 is not eq(2); none is sameas none; 1 is in numbers
1 is ge 1 and 2 is even
"""
TYPE_TESTS = (
    "boolean callable defined false float integer iterable mapping none number sequence string true undefined"
)

TEMPLATES = [
    "{% for a, (b, c) in [(1, 'xy')] %}{{ c, b, a }}{% endfor %}{% set a, b = 1, 2 %}{{ b }}",
    "{% for n in numbers if n > 0 %}{{ loop.index, loop.revindex, loop.first, loop.last, loop.length }}"
    "{{ loop.previtem }}/{{ loop.nextitem }}/{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for n in missing %}a{% else %}b{% endfor %}{% for key in table %}{{ key }}{% endfor %}",
    "{% set a = 0 %}{% for n in numbers %}{{ a }}{% set a = n %}{{ a }}{% endfor %}{{ a }}{{ n }}",
    "{% for r in 'ab' %}{% for c in 'xyz' %}{% if c == 'y' %}{% break %}{% endif %}{{ c }}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "{% if 0 %}a{% elif none %}b{% else %}{% set c = 1 %}{% endif %}{{ c }}",
    "{% set block %} a{{ 1 }} {% endset %}{{ block | trim }}{% filter indent(1) %}a\nb{% endfilter %}",
    "{% macro f(a, b=a ~ '!') %}{% set c = 1 %}{{ a }}{{ b }}{{ later }}{% endmacro %}"
    "{% set later = 3 %}{{ f(1) }}{{ f(b=2) }}{{ f('x') | length }}{{ c }}",
    "{% macro down(n) %}{{ n }}{{ down(n - 1) if n }}{% endmacro %}{{ down(40) }}",
    "{{ {'a': {'b': 1}} }}{{ '}} %}' }} { } {# {{ #}\r\nend\r\n\r\n",
]


def reference(source):
    return render_jinja_template([MESSAGES], chat_template=source, **DATA)[0][0]


def render(probe, source):
    probe("template", source=source)
    return probe.chat(MESSAGES, kwargs=DATA)["text"]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_expressions(probe):
    expressions = EXPRESSIONS.strip().replace("\n", "; ").split("; ")
    for subject in [
        "missing",
        "none",
        "true",
        "false",
        "0",
        "1.0",
        "floats[-1]",
        "''",
        "[]",
        "()",
        "{}",
        "range",
    ]:
        expressions += [f"{subject} is {test}" for test in TYPE_TESTS.split()]
    for expression in expressions:
        source = "{{ " + expression + " }}"
        assert render(probe, source) == reference(source), source


@pytest.mark.parametrize("source", TEMPLATES)
def test_statements(probe, source):
    assert render(probe, source) == reference(source)


def test_random_white_space_control(probe):
    rng = random.Random(0)

    def tag(opener, body, closer):
        text = "".join(rng.choices(["", " ", "\t", "\n", "\r\n", "x", "\xa0"], k=3))
        after = rng.choice(["", "", "-", "" if closer == "}}" else "+"])
        return f"{text}{opener}{rng.choice(['', '', '-', '+'])} {body} {after}{closer}"

    for _ in range(500):
        inner = [tag("{{", "1", "}}"), tag("{#", "note", "#}"), tag("{%", "set a = 1", "%}")]
        source = tag("{%", "if 1", "%}") + "".join(rng.sample(inner, 2)) + tag("{%", "endif", "%}")
        source += rng.choice(["", "\n", " \n\n"])
        assert render(probe, source) == reference(source), repr(source)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("\n{% include 'x' %}", "line 2: .*'include'"),
        ("{% if 0 %}{{ 1 | wordwrap }}{% endif %}", "'wordwrap'"),
        ("{{ 1 is escaped }}", "'escaped'"),
        ("{% for a in b recursive %}{% endfor %}", "recursive"),
        ("{% if 1 %}", "'endif' is missing"),
        ("{% break %}", "outside a loop"),
        ("{{ 'a }}", "not closed"),
        ("{{ " + "(" * 5000 + " }}", "nested"),
        ("{{ 1" + " + 1" * 5000 + " }}", "nested"),
        ("{% if 1 %}" * 5000, "nested"),
    ],
    ids=lambda text: text[:20],
)
def test_refused_at_load(probe, source, named):
    with pytest.raises(Refused, match=named):
        probe("template", source=source)


def grow(start, step):
    loop = "{% for i in range(999) %}{% set n.v = " + step + " %}{% endfor %}"
    return "{% set n = namespace(v=" + start + ") %}" + loop


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("\n\n{{ missing.x }}", "line 3: 'missing' is undefined"),
        ("{{ 'a' + table['absent'] }}", "'absent' is undefined"),
        ("{{ 'a' + 1 }}", "expected a string"),
        ("{{ numbers.append(1) }}", "'append'"),
        ("{{ 1 // 0 }}", "zero"),
        ("{{ 2 ** 64 }}", "64 bits"),
        ("{{ range(10 ** 9) }}", "range"),
        ("{{ 'a' * 10 ** 12 }}", "too long"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% for a in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "MiB"),
        (grow("'a'", "n.v + n.v"), "MiB"),
        (grow("[]", "[n.v]"), "nested"),
    ],
)
def test_refused_while_rendering(probe, source, named):
    probe("template", source=source)
    with pytest.raises(Refused, match=named):
        probe.chat(MESSAGES, kwargs=DATA)


def test_damaged_templates_render_alike_or_are_refused(probe):
    rng = random.Random(1)
    rendered = 0
    for _ in range(1500):
        source = rng.choice(TEMPLATES)
        cut = rng.randrange(len(source))
        source = source[:cut] + source[cut + rng.randint(1, 3) :]
        try:
            text = render(probe, source)
        except Refused:
            continue
        assert text == reference(source), source
        rendered += 1
    assert rendered > 100
