"""What every command shares: the options that name a store, and help that ends in examples."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import click

from logmem.cli import security
from logmem.cli.target import LOCATION, Target

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object per line."
)


class Command(click.Command):
    """Shows the docstring's `Examples:` last, with their lines as they are written."""

    def __init__(self, *, help: str, **settings: Any) -> None:
        text, _, examples = inspect.cleandoc(help).partition("\n\nExamples:\n")
        super().__init__(help=text, **settings)
        self.examples = inspect.cleandoc(f"\n{examples}").splitlines()

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for line in self.examples))


class StoreCommand(Command):
    """Calls its function, which may be async, with a `Target` made from the shared options."""

    def __init__(self, *, shared: Sequence[click.Option], **settings: Any) -> None:
        super().__init__(**settings)
        self._shared = [*shared, *LOCATION]
        self.params += [*self._shared, *security.OPTIONS]

    def invoke(self, ctx: click.Context) -> None:
        assert self.callback is not None
        chosen = {
            option.name: ctx.params.pop(option.name) for option in self._shared if option.name
        }
        on_kafka = chosen["log"] is not None or "to_log" in ctx.params
        target = Target(**chosen, security=security.settings(ctx, on_kafka=on_kafka))
        outcome = ctx.invoke(self.callback, target, **ctx.params)
        if inspect.iscoroutine(outcome):
            asyncio.run(outcome)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        apart = [*LOCATION, *security.OPTIONS]
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        own = [each for each in options if each not in apart]
        for title, params in (("Options", own), ("Store", LOCATION), ("Kafka", security.OPTIONS)):
            with formatter.section(title):
                formatter.write_dl([row for each in params if (row := each.get_help_record(ctx))])


def command(
    *shared: click.Option, name: str | None = None
) -> Callable[[Callable[..., Any]], StoreCommand]:
    return click.command(name, cls=StoreCommand, shared=shared)
