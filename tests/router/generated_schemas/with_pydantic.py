"""Prints the schemas that the installed pydantic writes. See test_generated_schemas.py."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str = ""


class Tree(BaseModel):
    children: list["Tree"] = Field([], max_length=1)


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


TYPES = {
    "tagged union with default tags": Annotated[Cat | Dog, Field(discriminator="kind")],
    "union": Cat | Dog | None,
    "tree": Tree,
    "enum": Colour,
    "UUID4": pydantic.UUID4,
    "Path": pathlib.Path,
    "FilePath": pydantic.FilePath,
    "HttpUrl": pydantic.HttpUrl,
    "SecretStr": pydantic.SecretStr,
    "Json": pydantic.Json[int],
    "bytes": bytes,
    "Decimal": decimal.Decimal,
    "datetime": datetime.datetime,
    "timedelta": datetime.timedelta,
    "IPv4Network": ipaddress.IPv4Network,
    "tuple": tuple[int, str],
    "set": set[int],
    "mapping": dict[str, int],
    "mapping with enum keys": dict[Colour, int],
    "mapping with patterned keys": dict[Annotated[str, Field(pattern="^[a-c]+$")], int],
    "mapping with short keys": dict[Annotated[str, Field(max_length=3)], int],
    "bounds": Annotated[int, Field(gt=0, le=100, multiple_of=5)],
    "anything": Any,
}
schemas = {
    name: pydantic.create_model("Answer", value=(kind, ...)).model_json_schema()
    for name, kind in TYPES.items()
}
for name, schema in schemas.items():
    print(json.dumps({"by": f"pydantic {pydantic.VERSION}", "name": name, "schema": schema}))
