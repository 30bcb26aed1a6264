"""The real frontend, before a scheduler that says what a test wrote down.

Run as `python -m support.scripted_server FLAGS`. In the model's folder, `answer.txt` holds the next
output, and `prompt.txt` gets the last prompt. No token is sent while there is a file `hold`.
"""

import functools
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

from mk_frontend.flags import parse_flags
from mk_frontend.messages import (
    Generate,
    Output,
    ReachedLength,
    SchedulerStats,
    ServerInfo,
    Stopped,
)
from mk_runtime.startup import prepare

END_OF_TURN = 255_001
FACTS = ServerInfo("scripted", "cpu", "float32", 262_144, 200_000, 200_000, 64, 32, 2048)


def recite(folder, link):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    link.ready(FACTS, SchedulerStats)
    while True:
        for asked in link.receive(0.1):
            if not isinstance(asked, Generate):
                continue
            prompt = tokenizer.decode(list(asked.prompt), skip_special_tokens=False)
            (folder / "prompt.txt").write_text(prompt)
            while (folder / "hold").exists():
                time.sleep(0.01)
            answer = (folder / "answer.txt").read_text()
            tokens = [*tokenizer.encode(answer, add_special_tokens=False).ids, END_OF_TURN]
            for token in tokens[: asked.max_new_tokens][:-1]:
                link.send([Output(asked.id, [token])])
                time.sleep(0.002)
            cut = len(tokens) > asked.max_new_tokens
            finish = ReachedLength() if cut else Stopped(END_OF_TURN)
            link.send([Output(asked.id, tokens[: asked.max_new_tokens][-1:], finish=finish)])


if __name__ == "__main__":
    from mk_frontend.server import serve

    options, settings, _ = prepare(parse_flags(sys.argv[1:]))
    serve(options, settings, functools.partial(recite, Path(options.model_path)))
