"""Child processes that always end."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys
import tempfile
import time

ROOT = pathlib.Path(__file__).parent.parent


def run_together(commands, timeout=900, cwd=ROOT):
    """Runs `python *arguments` for each `(arguments, environment)` at once."""
    with contextlib.ExitStack() as stack:
        children = []
        for arguments, environment in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            child = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=cwd,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
                | environment,
            )
            stack.callback(child.wait)
            stack.callback(child.kill)
            children.append((child, log))
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            codes = [child.poll() for child, _ in children]
            if None not in codes or any(codes):
                break
            time.sleep(0.1)
        outputs = [log.seek(0) or log.read() for _, log in children]
        assert codes == [0] * len(codes), "\n".join(x[-4000:] for x in outputs)
        return outputs


def run(*arguments, cwd=ROOT, **environment):
    return run_together([(arguments, environment)], cwd=cwd)[0]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            for _ in range(count)
        ]
        return [s.getsockname()[1] for s in sockets]
