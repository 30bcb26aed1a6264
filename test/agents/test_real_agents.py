"""Claude Code, Codex and OpenCode, with the documented settings, against a scripted model."""

import random

from PIL import Image

BEFORE = 'GREETING = "Helo"'
# Quotes, a backslash and the spellings of markers must reach the file unchanged.
AFTER = 'GREETING = "Grüße\\n"  # \'</parameter>\' <tool_call> <|END_ACTION|>\nCOUNT = {"a": [1]}'


def step(session, *calls):
    added = session.call(*calls)
    session.assert_extends_the_last_turn()
    return added


def fix_the_greeting(session, agent, project):
    file = project / "greeting.py"
    file.write_text(f"{BEFORE}\n")
    (notes := project / "notes.txt").write_text("Greet in German.")
    added = step(session, agent.read(file), agent.read(notes))
    assert "Helo" in added and "Greet in German." in added
    step(session, agent.edit(file, BEFORE, AFTER))
    assert "Grüße" in step(session, agent.read(file))
    session.finish("The greeting is fixed.")
    assert file.read_text() == f"{AFTER}\n"


def test_an_edit_with_a_screenshot_and_an_mcp_tool(start, agent, project):
    Image.new("RGB", (64, 64), "red").save(project / "screenshot.png")
    session = start("Fix the greeting.")
    assert "An image was left out" in step(session, agent.look_at(project / "screenshot.png"))

    description = "Finds a page of the team"
    if agent.tool_search:
        assert description not in session.prompt
        assert description in step(session, agent.tool_search)
    assert description in session.prompt
    assert "Style is at version 8" in step(
        session, (agent.mcp_tool, {"title": "Style", "version": 7})
    )
    fix_the_greeting(session, agent, project)


def test_an_edit_after_a_compaction(start, agent, project):
    rng = random.Random(0)
    session = start("Read the logs, then fix the greeting.")
    for number in range(80):
        log = project / f"{number}.log"
        words = rng.choices(["the", "job", "ran", "and", "was", "all", "red\n"], k=6000)
        log.write_text(" ".join(words))
        longest = len(session.tokens)
        added = session.call(agent.read(log))
        if agent.asks_for_a_summary in added:
            break
        session.assert_extends_the_last_turn()
    assert agent.asks_for_a_summary in added
    assert longest > 80_000 and session.max_tokens >= 32_000

    session.summarise("<summary>The logs are all read.</summary>")
    assert "The logs are all read." in session.prompt and len(session.tokens) < longest / 2
    fix_the_greeting(session, agent, project)
