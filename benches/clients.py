"""Agent frameworks at their defaults, against a running `citric serve`: clients.py [URL]

Each does chat, a typed result and a tool's round trip. They are no dependencies of the project:

    pip install langchain langchain-openai langchain-anthropic litellm openai-agents \\
        'pydantic-ai-slim[openai,anthropic]'

A small model may answer wrongly, or without the tool, so the table counts the good tries.
A request that the server refuses, or any other error, ends the run.
"""

# mypy: disable-error-code="import-not-found"

import json
import os
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import click
from pydantic import BaseModel

MODEL = "local"
CHAT = "What is the capital of France?"
TYPED = "Ada is 36 years old. Give her name and age."
TOOL = "What is the weather in Paris?"

OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


class Person(BaseModel):
    name: str
    age: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is sunny in {city}, and 37 degrees."


class Client(NamedTuple):
    chat: Callable[[], str]
    typed: Callable[[], Person]
    tool: Callable[[], str]


def langchain(provider: str) -> Client:
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    model = init_chat_model(f"{provider}:{MODEL}")
    agent = create_agent(model, [get_weather])
    return Client(
        lambda: model.invoke(CHAT).text,
        lambda: model.with_structured_output(Person).invoke(TYPED),
        lambda: agent.invoke({"messages": [_user(TOOL)]})["messages"][-1].text,
    )


def litellm() -> Client:
    from litellm import completion

    def ask(*chat: Any, **fields: Any) -> Any:
        where = {"model": f"openai/{MODEL}", "api_base": os.environ["OPENAI_BASE_URL"]}
        return completion(messages=list(chat), **where, **fields).choices[0].message

    def round_trip() -> str:
        schema = {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        }
        function = {"name": "get_weather", "description": get_weather.__doc__, "parameters": schema}
        tools = [{"type": "function", "function": function}]
        chat = [_user(TOOL), message := ask(_user(TOOL), tools=tools)]
        for call in message.tool_calls or ():
            result = get_weather(json.loads(call.function.arguments).get("city"))
            chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return (ask(*chat, tools=tools) if message.tool_calls else message).content or ""

    return Client(
        lambda: ask(_user(CHAT)).content,
        lambda: Person.model_validate_json(ask(_user(TYPED), response_format=Person).content),
        round_trip,
    )


def pydantic_ai(provider: str) -> Client:
    from pydantic_ai import Agent

    agent = partial(Agent, f"{provider}:{MODEL}")
    return Client(
        lambda: agent().run_sync(CHAT).output,
        lambda: agent(output_type=Person).run_sync(TYPED).output,
        lambda: agent(tools=[get_weather]).run_sync(TOOL).output,
    )


def agents_sdk() -> Client:
    from agents import Agent, Runner, function_tool

    def run(prompt: str, **settings: Any) -> Any:
        return Runner.run_sync(Agent("Assistant", model=MODEL, **settings), prompt).final_output

    return Client(
        partial(run, CHAT),
        partial(run, TYPED, output_type=Person),
        partial(run, TOOL, tools=[function_tool(get_weather)]),
    )


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


CLIENTS: dict[str, tuple[str, Callable[[], Client]]] = {
    "langchain-openai": ("langchain-openai", partial(langchain, "openai")),
    "langchain-anthropic": ("langchain-anthropic", partial(langchain, "anthropic")),
    "litellm": ("litellm", litellm),
    "pydantic-ai-openai": ("pydantic-ai-slim", partial(pydantic_ai, "openai")),
    "pydantic-ai-anthropic": ("pydantic-ai-slim", partial(pydantic_ai, "anthropic")),
    "openai-agents": ("openai-agents", agents_sdk),
}


@click.command(help=__doc__)
@click.argument("url", default="http://127.0.0.1:8000")
@click.option("--tries", default=5, show_default=True)
@click.option("--client", "names", type=click.Choice(list(CLIENTS)), multiple=True)
def main(url: str, tries: int, names: tuple[str, ...]) -> None:
    key = os.environ.get("CITRIC_API_KEY", "none")
    os.environ.update(OFFLINE, OPENAI_API_KEY=key, ANTHROPIC_API_KEY=key)
    os.environ.update(OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url)
    # LangChain reads these first.
    os.environ.update(OPENAI_API_BASE=f"{url}/v1", ANTHROPIC_API_URL=url)
    click.echo("| Client | Version | Chat | Typed result | Tool |\n|---|---|---|---|---|")
    for name in names or CLIENTS:
        package, make = CLIENTS[name]
        client = make()
        counts = [
            sum("Paris" in client.chat() for _ in range(tries)),
            sum(client.typed() == Person(name="Ada", age=36) for _ in range(tries)),
            sum("37" in client.tool() for _ in range(tries)),
        ]
        cells = [name, version(package), *(f"{count} of {tries}" for count in counts)]
        click.echo(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
