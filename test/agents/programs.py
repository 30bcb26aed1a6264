"""The three agents: how each is set up from docs/clients.md, and what its tools are called."""

import json
import re
import shlex
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs" / "clients.md").read_text()
WIKI = [sys.executable, str(HERE / "mcp_server.py")]


def documented(heading):
    """The first block of code under a heading of the page."""
    return re.search(rf"^#+ {heading}\n.*?^```\w+\n(.*?)^```", PAGE, re.S | re.M)[1]


class ClaudeCode:
    name = "claude"
    mcp_tool = "mcp__wiki__find_page"
    tool_search = ("ToolSearch", {"query": f"select:{mcp_tool}"})
    asks_for_a_summary = "create a detailed summary of the conversation"

    def set_up(self, home, project, task):
        """Returns the command, for a shell."""
        servers = {"mcpServers": {"wiki": {"command": WIKI[0], "args": WIKI[1:]}}}
        flags = ["-p", task, "--mcp-config", json.dumps(servers), "--permission-mode", "default"]
        flags += ["--allowedTools", f"Read,Edit,Bash(cat:*),{self.mcp_tool}"]
        return f"{documented('Claude Code').strip()} {shlex.join(flags)}"

    def read(self, path):
        return "Bash", {"command": f"cat {path}"}

    def look_at(self, path):
        return "Read", {"file_path": str(path)}

    def edit(self, path, old, new):
        return "Edit", {"file_path": str(path), "old_string": old, "new_string": new}


class Codex:
    name = "codex"
    mcp_tool = "mcp__wiki__find_page"
    tool_search = None
    asks_for_a_summary = "CONTEXT CHECKPOINT COMPACTION"

    def set_up(self, home, project, task):
        wiki = f"[mcp_servers.wiki]\ncommand = {WIKI[0]!r}\nargs = {WIKI[1:]!r}\n"
        wiki += "required = true\ndefault_tools_approval_mode = 'approve'\n"
        (home / ".codex").mkdir()
        (home / ".codex" / "config.toml").write_text(f"{documented('Codex')}\n{wiki}")
        return f"codex exec --skip-git-repo-check --sandbox workspace-write {shlex.quote(task)}"

    def read(self, path):
        return "exec_command", {"cmd": f"cat {path}"}

    def look_at(self, path):
        return "view_image", {"path": str(path)}

    def edit(self, path, old, new):
        return "exec_command", {"cmd": f"apply_patch <<'END'\n{patch(path, old, new)}\nEND"}


class CodexWithToolSearch(Codex):
    """Codex defers tools, and has a custom tool for patches, only for a model that it knows."""

    name = "codex-tool-search"
    tool_search = ("tool_search", {"query": "wiki page"})

    def set_up(self, home, project, task):
        return f"{super().set_up(home, project, task)} --model gpt-5.5"

    def edit(self, path, old, new):
        return "apply_patch", {"input": patch(path, old, new)}


def patch(path, old, new):
    lines = [f"-{line}" for line in old.split("\n")] + [f"+{line}" for line in new.split("\n")]
    return "\n".join(["*** Begin Patch", f"*** Update File: {path}", "@@", *lines, "*** End Patch"])


class OpenCode:
    name = "opencode"
    mcp_tool = "wiki_find_page"
    tool_search = None
    asks_for_a_summary = "Do not mention the summary process"

    def set_up(self, home, project, task):
        settings = json.loads(documented("OpenCode"))
        settings["mcp"] = {"wiki": {"type": "local", "command": WIKI}}
        (model,) = settings["provider"]["mk"]["models"].values()
        # Otherwise OpenCode replaces a screenshot itself, and the server never sees one.
        model["modalities"] = {"input": ["text", "image"], "output": ["text"]}
        (project / "opencode.json").write_text(json.dumps(settings))
        return f"opencode run {shlex.quote(task)}"

    def read(self, path):
        return "bash", {"command": f"cat {path}"}

    def look_at(self, path):
        return "read", {"filePath": str(path)}

    def edit(self, path, old, new):
        return "edit", {"filePath": str(path), "oldString": old, "newString": new}


AGENTS = [ClaudeCode(), Codex(), CodexWithToolSearch(), OpenCode()]
