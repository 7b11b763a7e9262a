"""Telling reasoning from text, and limiting its length."""

from tests.checkpoints import HI
from tests.inputs.kinds import CHATML
from tests.parsing.scripted import (
    NUMBER,
    every_marker,
    model_of,
    model_with,
    summary,
)


@every_marker
def test_reasoning(markers):
    def says(answer, *messages, **options):
        return summary(model_of("Hermes", markers).says(answer, *messages, **options))[:2]

    assert says("<think>\na\n\nb\n</think>\n\nc ") == ("a\n\nb", "c ")
    assert says("a</think>b", reasoning_effort="high") == ("a", "b")
    assert says("a ", chat_template_kwargs={"enable_thinking": True}) == ("a", "")
    assert says("<think>a.</think>b.c", stop=".") == ("a.", "b")
    assert says(" <thin") == (None, " <thin")
    for begun, parts in ("<think>", ("a", "b")), ("<think>x</think>", (None, "a")):
        messages = [*HI, {"role": "assistant", "content": begun}]
        assert (
            says("a</think>b" if parts[0] else "a", messages, continue_final_message=True) == parts
        )


def test_olmo_3_opens_its_reasoning_with_plain_text_and_never_names_the_end():
    model = model_with(CHATML + "<think>", "text")
    assert summary(model.says("Hm.\n</think>\n\na"))[:2] == ("Hm.", "a")
    assert model.allows("Hm.\n</think>\n\n12", **NUMBER) and not model.allows("12", **NUMBER)
