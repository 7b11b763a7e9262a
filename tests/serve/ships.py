"""A typed answer and a strict tool, for the tests of each API."""

from typing import Literal

import openai
from pydantic import BaseModel


class Ship(BaseModel):
    rig: Literal["gaff", "sloop"]
    afloat: bool


LAUNCH = openai.pydantic_function_tool(Ship, name="launch")
