"""Arguments that several commands take."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

Target = Annotated[str, typer.Argument(metavar="FILE", help="A cluster file, or a model's name.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Overrides a key, as in decode.replicas=2."),
]
Name = Annotated[str | None, typer.Argument(help="May be left out when one cluster runs.")]
LengthScale = Annotated[
    float | None, typer.Option(metavar="X", help="Multiplies a trace's lengths.")
]
TimeScale = Annotated[
    float | None, typer.Option(metavar="X", help="Multiplies a trace's arrival times.")
]
Ttft = Annotated[str, typer.Option(metavar="TIME", help="Limit on the first token.")]
Itl = Annotated[str, typer.Option(metavar="TIME", help="Limit on each request's p99 gap.")]


class Commands(TyperGroup):
    """Typer's help shows a flag's type, as if the flag took a value. Here it shows none."""

    def get_params(self, context: Any) -> list[Any]:
        own = super().get_params(context)
        others = (
            each for command in self.commands.values() for each in command.get_params(context)
        )
        for parameter in (*own, *others):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return own
