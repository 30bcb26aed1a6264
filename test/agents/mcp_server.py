"""An MCP server on standard input and output, with one tool."""

import json
import sys

TOOL = {
    "name": "find_page",
    "description": "Finds a page of the team's wiki by its title.",
    "inputSchema": {
        "type": "object",
        "properties": {"title": {"type": "string"}, "version": {"type": "integer"}},
        "required": ["title"],
    },
}


def result(method, params):
    if method == "initialize":
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "wiki", "version": "1"},
        }
    if method == "tools/list":
        return {"tools": [TOOL]}
    if method == "tools/call":
        title, version = params["arguments"]["title"], params["arguments"]["version"]
        return {"content": [{"type": "text", "text": f"{title} is at version {version + 1}."}]}
    return None


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            found = result(request["method"], request.get("params"))
            reply = {"result": found} if found else {"error": {"code": -32601, "message": "No."}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
