"""A simulator that is a program: it listens on a port, and keeps its state in its folder."""

import json
import socket
import sys
from pathlib import Path

STATE = Path("state.json")

with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as server:
    print("listening", flush=True)
    with server.accept()[0].makefile("rw") as client:
        for line in client:
            request = json.loads(line)
            if "inflow" in request:
                level = json.loads(STATE.read_text())
                request["level"] = min(max(level + request["inflow"] - 0.05, 0), 1)
            STATE.write_text(json.dumps(request["level"]))
            print(STATE.read_text(), file=client, flush=True)
