"""The choices that several public functions offer, as types for editors and type checkers."""

from typing import Literal, TypeAlias

Split: TypeAlias = Literal["first-dot", "last-dot"]
OnError: TypeAlias = Literal["raise", "skip", "skip-shards"]
RowFormat: TypeAlias = Literal["json", "parquet"]
Engine: TypeAlias = Literal["local", "ray"]
