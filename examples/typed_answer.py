"""Get an answer as a pydantic object. Usage: python examples/typed_answer.py [ENGINE]"""

import sys
from typing import Literal

from pydantic import BaseModel

from trtgen import Generator


class City(BaseModel, extra="forbid"):
    name: str
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


engine = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
question = "Give the name and the continent of the capital of France, as JSON."
with Generator(engine) as generator:
    result = generator.chat([{"role": "user", "content": question}], json_schema=City)
print(repr(City.model_validate_json(result.text)))
