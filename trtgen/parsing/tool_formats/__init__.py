"""The formats in which models write tool calls, one to a file."""

from trtgen.parsing.tool_formats.base import ToolFormat
from trtgen.parsing.tool_formats.gemma4 import EarlyGemma4, Gemma4
from trtgen.parsing.tool_formats.granite import Granite3
from trtgen.parsing.tool_formats.harmony import Harmony
from trtgen.parsing.tool_formats.hermes import Hermes
from trtgen.parsing.tool_formats.llama3 import Llama3
from trtgen.parsing.tool_formats.mistral import Mistral, MistralList, MistralWithIds
from trtgen.parsing.tool_formats.qwen_xml import QwenXml

# A template may have the signs of several formats, so the more specific ones come first.
TOOL_FORMATS: tuple[ToolFormat, ...] = (
    Harmony(),
    Gemma4(),
    QwenXml(),
    Hermes(),
    MistralWithIds(),
    Mistral(),
    MistralList(),
    Granite3(),
    Llama3(),
)


def detect_tool_format(template: str) -> ToolFormat | None:
    """Return the format in which a chat template writes calls, if it is a known one."""
    for tool_format in TOOL_FORMATS:
        if all(sign in template for sign in tool_format.signs):
            if isinstance(tool_format, Gemma4) and EarlyGemma4.is_written_by(template):
                return EarlyGemma4()
            return tool_format
    return None
