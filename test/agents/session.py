"""Lets a test take the model's part in a conversation with a running agent."""

import itertools
import time

TITLE_REQUEST = "You are a title generator"
SECONDS_A_TURN = 120


class Session:
    def __init__(self, model, process):
        self._model, self._process = model, process
        self._cached = []
        """The last prompt and its answer, which a server would have in its cache."""
        self._turns = 0
        self._receive()

    def call(self, *calls):
        """Answers with calls, and returns what the agent's next prompt adds."""
        self._answer("I will use a tool.", calls)
        self._receive()
        return self._model.decode(self.tokens[self.shared_tokens :])

    def summarise(self, summary):
        self._answer(summary)
        self._receive()

    def finish(self, text):
        self._answer(text)
        assert self._process.wait(SECONDS_A_TURN) == 0

    @property
    def shared_tokens(self):
        same = map(int.__eq__, self._cached, self.tokens)
        return sum(itertools.takewhile(bool, same))

    def assert_extends_the_last_turn(self):
        start = max(self.shared_tokens - 20, 0)
        before, now = (self._model.decode(ids[start:][:80]) for ids in (self._cached, self.tokens))
        assert self.shared_tokens == len(self._cached), f"{before!r}\nbecame\n{now!r}"

    def _answer(self, text, calls=()):
        self._turns += 1
        thought = f"This is step {self._turns}."
        answer = self._model.answer(self._request, self.prompt, thought, text, calls)
        self._cached = self.tokens + answer

    def _receive(self):
        deadline = time.monotonic() + SECONDS_A_TURN
        while not self._model.connection.poll(0.1):
            assert self._process.poll() is None, "The agent has ended."
            assert time.monotonic() < deadline, "The agent sends nothing."
        request, _ = self._model.connection.recv()
        self._request, self.max_tokens = request.id, request.max_new_tokens
        self.tokens = list(request.prompt)
        self.prompt = self._model.decode(self.tokens)
        print(f"A prompt of {len(self.tokens)} tokens, with room for {self.max_tokens} more")
        if TITLE_REQUEST in self.prompt:
            self._model.answer(self._request, self.prompt, "Easy.", "A title")
            self._receive()
