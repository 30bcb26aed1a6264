"""North's way of writing thinking, text and tool calls, behind SGLang's chat routes."""

PARSER_NAME = "cohere_command4"
