"""LangChain's ChatOpenAI, on both of its APIs. It runs in the clients' environment: chat_model.py URL MODEL"""

import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

FACT = "Ada is 36 years old and lives in London. Give her name, age and city as JSON."


class Person(BaseModel):
    """Someone whom the text describes."""

    name: str
    age: int
    city: Literal["London", "Paris", "Rome"]


@tool
def weather(city: Literal["London", "Paris", "Rome"]) -> str:
    """Tell the weather in a city."""
    return f"It is raining in {city}."


def joined(chunks):
    first, *rest = chunks
    assert rest, "the answer came in one piece"
    return sum(rest, first)


def check_text(llm):
    whole, streamed = llm.invoke("What is the capital of France?"), joined(llm.stream("What is the capital of France?"))
    assert "Paris" in whole.text and whole.text == streamed.text
    assert whole.usage_metadata["total_tokens"] == streamed.usage_metadata["total_tokens"]
    print(f"  text: {whole.text!r}")


def check_structured_output(llm):
    for method in ("json_schema", "function_calling"):
        structured = llm.with_structured_output(Person, method=method)
        person = structured.invoke(FACT)
        assert isinstance(person, Person) and list(structured.stream(FACT))[-1] == person
        print(f"  {method}: {person!r}")


def check_tools(llm):
    messages = [HumanMessage("What is the weather in Paris?")]
    calling = llm.bind_tools([weather], tool_choice="any", parallel_tool_calls=False)
    reply = calling.invoke(messages)
    (call,), (streamed,) = reply.tool_calls, joined(calling.stream(messages)).tool_calls
    assert (call["name"], call["args"]) == ("weather", streamed["args"])

    answer = llm.bind_tools([weather]).invoke([*messages, reply, weather.invoke(call)])
    assert answer.usage_metadata["input_tokens"] > reply.usage_metadata["input_tokens"]
    assert answer.text or answer.tool_calls
    print(f"  tools: weather({call['args']}), and then {answer.text or answer.tool_calls!r}")


url, model = sys.argv[1:]
for responses in (False, True):
    print("/v1/responses" if responses else "/v1/chat/completions")
    options = {"temperature": 0, "max_tokens": 100, "max_retries": 0, "stream_usage": True}
    llm = ChatOpenAI(base_url=f"{url}/v1", model=model, use_responses_api=responses, **options)
    check_text(llm)
    check_structured_output(llm)
    check_tools(llm)
