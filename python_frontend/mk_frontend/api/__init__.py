"""OpenAI's and Anthropic's APIs: reads their requests, and writes their replies."""
