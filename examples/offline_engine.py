"""Generation without a server: python examples/offline_engine.py [MODEL]"""

import sys

import mk_runtime

PROMPTS = ["The capital of France is", "def fibonacci(n):"]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with mk_runtime.Engine(model_path=model, max_total_tokens=2048) as engine:
        answers = engine.generate(PROMPTS, {"temperature": 0, "max_new_tokens": 8})
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        print(prompt + answer["text"])


if __name__ == "__main__":  # The engine spawns processes, which import this file.
    main(*sys.argv[1:])
