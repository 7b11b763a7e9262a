"""JSON schemas, from a user's text to a grammar and a validator.

`drafts` rewrites a schema of any draft in one standard form. `validation` checks finished answers
against that form. `enforceable` reduces it to what token masks can enforce, which `lark` turns
into a grammar.
"""

from trtgen.structured.schema.enforceable import enforceable_schema

__all__ = ["enforceable_schema"]
