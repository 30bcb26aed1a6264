"""A tool-calling loop with OpenAI's client: python examples/openai_tools.py [URL]

The server must have a model that calls tools, such as North Mini Code or Qwen3.
"""

import json
import os
import sys

from openai import OpenAI

LIST_FILES = {
    "name": "list_files",
    "description": "List the files in a folder.",
    "parameters": {
        "type": "object",
        "properties": {"folder": {"type": "string"}},
        "required": ["folder"],
    },
}
MOST_TURNS = 8


def list_files(folder: str) -> str:
    try:
        return "\n".join(sorted(os.listdir(folder)))
    except OSError as error:
        return str(error)


def main(url: str = "http://127.0.0.1:30000") -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key="unused")
    tools = [{"type": "function", "function": LIST_FILES}]
    messages = [{"role": "user", "content": "What kind of project is in the current folder?"}]
    for _ in range(MOST_TURNS):
        answer = client.chat.completions.create(model="any", messages=messages, tools=tools)
        message = answer.choices[0].message
        if not message.tool_calls:
            print(message.content)
            return
        # Sent back whole, with its reasoning, the turn is found in the prefix cache.
        messages.append(message.to_dict())
        for call in message.tool_calls:
            print(f"{call.function.name}({call.function.arguments})")
            result = list_files(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    sys.exit(f"The model was still calling tools after {MOST_TURNS} turns.")


if __name__ == "__main__":
    main(*sys.argv[1:])
