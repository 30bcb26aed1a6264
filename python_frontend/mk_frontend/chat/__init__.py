"""From a chat's messages to a prompt, and from the model's text to an answer."""
