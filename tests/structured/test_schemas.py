"""Which schemas are accepted, what their masks allow, and what validation adds to that."""

import enum
import json
import operator
import socket
from datetime import date
from decimal import Decimal
from itertools import product
from pathlib import Path

import pydantic
import pytest

from tests.parsing.scripted import model_of
from tests.structured.masks import allows, params_of, sentencepiece_processor, walk
from trtgen.errors import ArgumentError
from trtgen.outputs import ToolCall
from trtgen.structured.limits import MAX_PROPERTIES
from trtgen.structured.schema import enforceable_schema
from trtgen.structured.schema.drafts import MAX_SCHEMA_LENGTH
from trtgen.structured.validation import InvalidAnswer, answer_schemas, validate_answer

BIG = 1234567890123456789
INTEGER = {"type": "integer"}
AGE = {"type": "object", "properties": {"age": INTEGER}}


def string(**keywords):
    return {"type": "string", **keywords}


def validate(schema, text):
    validate_answer(answer_schemas(json.dumps(schema), {}), text, [])


def is_valid(schema, text):
    try:
        validate(schema, text)
    except InvalidAnswer:
        return False
    return True


# Each case has a schema, texts that fit it, and texts that do not. Masks alone tell them apart.
MASKED = [
    ({"enum": [BIG, BIG + 2, "a"]}, [BIG, BIG + 2, '"a"'], [BIG - 21, BIG + 1]),
    ({"const": {"a": [-BIG, 1]}}, [f'{{"a": [{-BIG}, 1]}}'], [f'{{"a": [{21 - BIG}, 1]}}']),
    ({"const": 1e23}, [10**23], [int(1e23)]),
    (INTEGER | {"minimum": BIG}, [BIG, BIG + 11, 10**30], [BIG - 1, 5, -BIG]),
    (INTEGER | {"exclusiveMaximum": -BIG}, [-BIG - 1], [-BIG, 0]),
    ({"minimum": BIG, "maximum": BIG + 300}, [BIG + 300, "null"], [BIG + 301, BIG * 10]),
    (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [0.5]),
    ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [1.5, "-2e30"], ["null"]),
    (
        {"properties": {"a": string(), "id": {"const": BIG}, "next": {"$ref": "#"}}}
        | {"type": "object", "required": ["id"]},
        [f'{{"id":{BIG}}}', f'{{\n "a": "x", "id": {BIG}, "next": {{"id": {BIG}}}, "z": [1]\n}}'],
        ["{}", f'{{"id":{BIG},"next":{{"id":{BIG + 1}}}}}', f'{{"id":{BIG},"id":1}}'],
    ),
    (
        {"type": "array", "prefixItems": [INTEGER], "items": {"const": BIG}}
        | {"minItems": 2, "maxItems": 3},
        [f"[1,{BIG}]", f"[ 12, {BIG} , {BIG} ]"],
        ["[1]", f"[1,{BIG},{BIG},{BIG}]", f"[1,{BIG + 1}]"],
    ),
    (
        {"properties": {"age": {"minimum": 0, "pattern": "a", "format": "uuid"}}},
        ['{"age":6.022e23,"b":-1}', '{"age":null}'],
        ['{"age":-1}', '{"age":"a"}', r'{"age":1,"\u0061ge":1}'],
    ),
    (
        {"properties": {"a": INTEGER, "b": INTEGER, "c": False}, "minProperties": 1},
        ['{"a":1}', '{"b":1}', '{"a":1,"b":1}', '{"d":1}', "1"],
        ["{}", "{ }", '{"c":1}'],
    ),
    ({"additionalProperties": {"maximum": 0.5}, "minProperties": 1}, ['{"a":0.1}'], ["{}"]),
    (string(pattern=r"^[^/\\]+$"), [r'"a\"b\n"'], [r'"..\\x"', '"a/b"']),
    (string(pattern='^[^"]+$'), [r'"a\\b"'], [r'"a\"b"']),
    (string(pattern=r"^[\w-.[]+\Z"), ['"a-.["'], ['"a,"', '"é"']),
    (string(pattern=r"^{\<[^]\uD83D\uDE00}$"), ['"{<a😀}"'], ['"<a😀"']),
    (
        {"patternProperties": {'^[^"]$': True}, "additionalProperties": False},
        ['{"a":1}'],
        [r'{"\"":1}'],
    ),
    (string(format="date-time"), ['"2024-02-29T23:59:59Z"'], ['"2023-02-29T00:00:00Z"']),
    (string(format="time"), ['"12:00:59.5+01:00"'], ['"12:00:60Z"']),
    (string(format="ship"), ['"any"', r'"caf\u00e9"'], [1]),
    (AGE, ['{"age":1,"agent":"x"}'], [r'{"age":1,"\u0061ge":"x"}']),
    (
        AGE | {"additionalProperties": string()},
        ['{"age":1,"ag":"x","ages":"y","":"z"}'],
        [r'{"age":1,"\u0061ge":"x"}', '{"age":1,"b":1}', '{"age":1,"age":"x"}'],
    ),
    ({"propertyNames": string(), "additionalProperties": INTEGER}, ['{"a":1}'], ['{"a":""}']),
    ({"propertyNames": {"enum": ["a", "b"]}}, ['{"b":1}'], ['{"c":1}']),
    ({"propertyNames": {"pattern": "^x"}}, ['{"xy":1}'], ['{"y":1}']),
    ({"allOf": [AGE, {"properties": {"age": {"minimum": 3}}}]}, ['{"age":3}'], ['{"age":2}']),
    (
        AGE | {"oneOf": [{"required": ["age"]}, {"required": ["born"]}]},
        ['{"age":1}', '{"born":1}'],
        ["{}", '{"age":""}'],
    ),
    (
        {"properties": {"next": {"$ref": "#", "required": ["a"]}}},
        ['{"next":{"next":{"a":1},"a":1}}'],
        ['{"next":{"next":{},"a":1}}'],
    ),
    ({"properties": {"a": INTEGER | {"const": ""}}}, ["{}"], ['{"a":1}']),
    # The keywords of older drafts.
    ({"items": [INTEGER], "additionalItems": False}, ["[1]"], ["[1,2]", '[""]']),
    ({"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    ({"properties": {"a": {"required": True}}}, ['{"a":1}'], ["{}"]),
    ({"items": {"$ref": "#n"}, "$defs": {"n": INTEGER | {"$anchor": "n"}}}, ["[1]"], ['[""]']),
    (
        {"$schema": "http://json-schema.org/draft-04/schema#", "definitions": {"n": INTEGER}}
        | {"items": {"id": "item.json", "allOf": [{"$ref": "#/definitions/n"}]}},
        ["[1]"],
        ['[""]'],
    ),
]


@pytest.mark.parametrize(("schema", "fitting", "unfitting"), MASKED)
def test_masks_and_validation_agree(schema, fitting, unfitting):
    for text in map(str, fitting):
        assert allows(schema, text) and is_valid(schema, text), text
    for text in map(str, unfitting):
        assert not allows(schema, text) and not is_valid(schema, text), text


@pytest.mark.parametrize(
    ("schema", "fitting", "unfitting", "named"),
    [
        (
            {"items": {"uniqueItems": True}},
            "[[1,2]]",
            "[[1,1]]",
            '"uniqueItems" of its schema at /0',
        ),
        ({"not": INTEGER, "x-guidance": {"lenient": True}}, '""', "1", '"not"'),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "1.5", "1", '"oneOf"'),
        ({"dependencies": {"a": ["b"]}}, '{"a":1,"b":1}', '{"a":1}', '"dependentRequired"'),
        ({"contains": INTEGER}, "[1]", "[null]", '"contains"'),
        ({"if": INTEGER, "then": {"minimum": 5}}, "5", "4", '"minimum"'),
        (AGE | {"unevaluatedProperties": False}, "{}", '{"b":1}', '"unevaluatedProperties"'),
        (AGE | {"minProperties": 2}, '{"age":1,"b":1}', '{"b":1}', '"minProperties"'),
        (string(pattern=r"^(?!b)\w+$"), '"ab"', '"ba"', '"pattern"'),
        (string(format="regex"), '"a"', '"("', '"format"'),
        (INTEGER | {"maximum": 2**63 - 1}, str(2**63 - 1), str(2**63), '"maximum"'),
        ({"maximum": 3.4e38}, "1e38", "1e999", '"maximum"'),
        ({"patternProperties": {"a": INTEGER, "b": {"minimum": 2}}}, '{"ab":2}', '{"ab":1}', "min"),
        ({"type": "object"}, '{"a":1}', '{"a":1,"a":2}', "the key 'a' twice"),
        (
            string(pattern=r"^(\S+\s+){0,99}\S+$", maxLength=800),
            '"a few words"',
            json.dumps("a" * 801),
            '"maxLength"',
        ),
    ],
)
def test_validation_names_what_masks_cannot_enforce(schema, fitting, unfitting, named):
    assert allows(schema, fitting) and is_valid(schema, fitting)
    assert allows(schema, unfitting)
    with pytest.raises(InvalidAnswer, match=named):
        validate(schema, unfitting)


@pytest.mark.parametrize(
    ("lowest", "highest"),
    [(0, 0.25), (0.05, 0.95), (-1.25, -1), (-1.5, 1e-05), (2.5e-06, 6.02e12), (-90, 0), (1, 1.2)],
)
@pytest.mark.parametrize("is_exclusive", [False, True])
def test_the_bounds_of_a_number_are_exact(lowest, highest, is_exclusive):
    keywords = ("exclusiveMinimum", "exclusiveMaximum") if is_exclusive else ("minimum", "maximum")
    number = {"type": "number"} | dict(zip(keywords, (lowest, highest), strict=True))
    precedes = operator.lt if is_exclusive else operator.le

    def fits(text):
        low, value, high = (Decimal(str(each)) for each in (lowest, text, highest))
        return precedes(low, value) and precedes(value, high)

    plain = "0 0.0 0.00001 0.0000025 0.000002 0.05 0.2 0.250 0.251 0.9 0.96 1 1.0 1.2 1.26 90 91"
    scientific = "1e-05 1.1e-5 2.5e-06 2.4E-6 1e-7 1e0 1.2e-0 9e1 6.02e+12 6.021e12 1e13 8.5e-1"
    for sign, digits in product(("", "-"), f"{plain} {scientific}".split()):
        text = sign + digits
        mantissa = text.lower().partition("e")[0]
        assert allows({"items": number}, f"[{text}]") == (fits(text) and fits(mantissa)), text


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("duration", "P P1W P1Y2M3DT4H5M6S PT5M P1D2M PT P1DT PT1.5S P1Y2D 1D"),
        ("email", "a@b a.b+c@d-e.org o'x@[1.2.3.4] a..b@c .a@b a@-b a@b. a a@b@c"),
        ("hostname", "a a-b.c1 -a a- a..b a_b"),
        ("ipv4", "0.10.199.255 1.2.3 1.2.3.256 01.2.3.4"),
        ("ipv6", ":: ::1 1:: 1:2:3:4:5:6:7:8 1:2:3:4:5:6:7:: 1:2:3:4:5:6:7 1::3:4:5:6:7:8:9"),
        ("ipv6", "::2:3:4:5:6:7:8 1:2::1.2.3.4 1:2:3:4:5:6::1.2.3.4 12345:: ::: 1::2::3"),
        ("uri", "a: urn:a:b file:///a h://u:p@[::1]:80/a//b?c=/#? a/b h://a:b h:%2 h:#a#b h:[]"),
        ("uri-reference", "a/b:c ../a //h/a /a ?a #a h:a 1:a [] a%"),
        ("uuid", "123e4567-e89b-02d3-0456-42661417400F 123e4567e89b02d3045642661417400F"),
    ],
)
def test_masks_know_a_format_as_the_validator_does(name, texts):
    schema = string(format=name)
    verdicts = {text: is_valid(schema, json.dumps(text)) for text in texts.split()}
    assert set(verdicts.values()) == {True, False}
    assert {text: allows(schema, json.dumps(text)) for text in verdicts} == verdicts


def test_a_date_is_a_real_one():
    for year, month, day in product([0, 1, 1900, 2000, 2023, 2024], range(14), range(27, 33)):
        text = f"{year:04}-{month:02}-{day:02}"
        try:
            is_real = bool(date.fromisoformat(text))
        except ValueError:
            is_real = False
        assert allows(string(format="date"), f'"{text}"') == is_real, text


def test_a_random_writer_satisfies_what_pydantic_generates():
    class Flag(enum.Enum):
        RED = "red"
        BLUE = "blue"

    class Ship(pydantic.BaseModel, extra="forbid"):
        crew: set[str] = pydantic.Field(max_length=0)
        log: Path = pydantic.Field(json_schema_extra={"maxLength": 3})
        id: pydantic.UUID4
        flags: dict[Flag, bool]
        launched: date

    processor = sentencepiece_processor()
    params = params_of(processor, json_schema=Ship)
    for seed in range(5):
        text = processor.tokenizer.decode(walk(processor, params, seed))
        Ship.model_validate_json(text)
        validate(Ship.model_json_schema(), text)


def test_a_request_carries_the_schemas_of_its_enforced_tools():
    unique = {"type": "object", "properties": {"crew": {"uniqueItems": True}}}
    tools = [
        {"name": "f", "parameters": unique, "strict": True},
        {"name": "g", "parameters": unique},
    ]
    model = model_of()
    assert model.input(tools=tools[1:]).schemas is None
    assert model.input(tools=tools, tool_choice="required").schemas.tools.keys() == {"f", "g"}

    answer = '<tool_call>\n{"name": "f", "arguments": {"crew": [1, 1]}}\n</tool_call>'
    result = model.says(answer, tools=tools)
    with pytest.raises(InvalidAnswer, match='The call of f breaks the keyword "uniqueItems"'):
        validate_answer(model.input(tools=tools).schemas, result.text, result.tool_calls)


def test_only_the_calls_of_enforced_tools_are_validated():
    schemas = answer_schemas('{"type": "null"}', {"f": AGE})
    validate_answer(schemas, "", [ToolCall("1", "f", '{"age": 1}'), ToolCall("2", "g", "[")])
    with pytest.raises(InvalidAnswer, match=r'The call of f breaks the keyword "type".* at /age'):
        validate_answer(schemas, "", [ToolCall("1", "f", '{"age": ""}')])
    assert answer_schemas(None, {}) is None


def test_an_object_may_have_many_optional_properties():
    properties = {f"key{n}": INTEGER for n in range(MAX_PROPERTIES)}
    assert allows({"properties": properties}, '{"key1":1,"key2000":2}')
    with pytest.raises(ArgumentError, match=f"at most {MAX_PROPERTIES}"):
        enforceable_schema({"properties": properties | {"more": INTEGER}})


def test_many_choices_on_one_value_do_not_multiply():
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]
    text = json.dumps({f"a{n}": 0 for n in range(30)})
    assert allows({"allOf": choices}, text) and is_valid({"allOf": choices}, text)


def test_another_document_is_never_fetched(tmp_path):
    file = tmp_path / "schema.json"
    file.write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for address in url, file.as_uri():
            with pytest.raises(ArgumentError, match="never fetched"):
                enforceable_schema({"not": {"$ref": address}})
        assert is_valid(INTEGER | {"$schema": url}, "1")
        with pytest.raises(BlockingIOError):
            server.accept()
    assert allows({"$ref": "http://json-schema.org/draft-07/schema#"}, '{"type":"null"}')


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": "string"}}, "not valid at properties/a"),
        ({"minLength": -1}, "not valid at minLength"),
        ({"$ref": "#/$defs/ship"}, "'#/\\$defs/ship' is not in the schema"),
        ({"$ref": 1}, "not in the schema"),
        ({"const": "\ud800"}, "cannot be used"),
        ({"description": "a" * MAX_SCHEMA_LENGTH}, f"at most {MAX_SCHEMA_LENGTH}"),
        (AGE | {"required": ["b"], "additionalProperties": False}, "the property 'b' is required"),
        (string(minLength=3, maxLength=2), "minLength is greater"),
        ({"$dynamicAnchor": "a", "items": {"$id": "b", "$dynamicAnchor": "a"}}, "dynamicAnchor"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused(schema, message):
    with pytest.raises(ArgumentError, match=message):
        enforceable_schema(schema)
